// The CUDA module's own source, run on the host. A nonzero `stream` reverses the order of threads.
#include <pybind11/pybind11.h>

#include "cuda_shim.h"
// The shim must precede the kernels.
#include "../../csrc/cuda/binding.h"

struct HostLauncher {
  HostLauncher(int, std::uintptr_t stream) : is_reversed(stream) {}

  template <class Kernel, class... Arguments>
  void operator()(Kernel kernel, dim3 grid, int block_threads,
                  const Arguments&... arguments) const {
    shim::run_grid(grid, block_threads, is_reversed, [&] { kernel(arguments...); });
  }

  bool is_reversed;
};

PYBIND11_MODULE(FASTMB_MODULE, m) { fastmb::define_kernel_functions<HostLauncher>(m); }
