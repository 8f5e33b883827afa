// The module of the CPU kernels. setup.py compiles this file once per instruction set.
#include "../binding.h"  // first, since Python.h sets feature macros
#include "bindings/chcf.h"
#include "bindings/graph.h"
#include "bindings/ranking.h"
#include "bindings/softmax.h"
#include "bindings/sparse_product.h"
#include "bindings/trees.h"

namespace fastmb {
namespace {

// The instruction sets that this processor supports, fastest first.
std::vector<std::string> get_instruction_sets() {
  std::vector<std::string> names;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
    names.push_back("avx512");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) names.push_back("avx2");
#endif
  names.push_back("portable");
  return names;
}

}  // namespace
}  // namespace fastmb

PYBIND11_MODULE(FASTMB_MODULE, module) {
  module.def("get_instruction_sets", fastmb::get_instruction_sets);
  fastmb::bind_chcf(module);
  fastmb::bind_graph(module);
  fastmb::bind_ranking(module);
  fastmb::bind_sparse_product(module);
  fastmb::bind_trees(module);
  fastmb::bind_softmax(module);
}
