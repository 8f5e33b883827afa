// Python bindings of the softmax loss.
#pragma once

#include "../../binding.h"
#include "../softmax.h"

namespace fastmb {
namespace {

void softmax_loss(py::handle softmax_problem, int num_threads) {
  const py::object queries = softmax_problem.attr("queries"), keys = softmax_problem.attr("keys");
  const softmax::Problem problem{get_data_ptr<float>(queries),
                                 get_data_ptr<float>(keys),
                                 get_data_ptr<int64_t>(softmax_problem.attr("targets")),
                                 get_data_ptr<float>(softmax_problem.attr("row_weights")),
                                 get_data_ptr<float>(softmax_problem.attr("queries_grad")),
                                 get_data_ptr<float>(softmax_problem.attr("keys_grad")),
                                 get_data_ptr<float>(softmax_problem.attr("loss")),
                                 get_size(queries, 0),
                                 get_size(keys, 0),
                                 get_size(keys, 1),
                                 softmax_problem.attr("inverse_temperature").cast<double>()};
  py::gil_scoped_release release_gil;
  softmax::run(problem, num_threads);
}

inline void bind_softmax(py::module_& module) { module.def("softmax_loss", softmax_loss); }

}  // namespace
}  // namespace fastmb
