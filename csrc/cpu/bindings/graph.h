// Python bindings of the graph kernels.
#pragma once

#include "../../binding.h"
#include "../edge_dot.h"
#include "../edge_softmax.h"
#include "../linear.h"
#include "../normalize_edges.h"
#include "../propagate.h"

namespace fastmb {
namespace {

void propagate_layers(py::handle graph, py::handle input, py::handle addends, py::handle output,
                      py::handle scratch, const std::vector<float>& layer_weights,
                      int num_threads) {
  const propagate::Problem problem =
      read_propagation(graph, input, addends, output, scratch, layer_weights);
  py::gil_scoped_release release_gil;
  propagate::run(problem, num_threads);
}

void compute_edge_dot(py::handle indptr, py::handle indices, py::handle x, py::handle y,
                      py::handle output, int num_threads) {
  const propagate::EdgeDot problem = read_edge_dot(indptr, indices, x, y, output);
  py::gil_scoped_release release_gil;
  propagate::compute_edge_dot(problem, num_threads);
}

// For a kernel from one float per entry to another. It ignores which rows are items.
template <auto kKernel>
void transform_entries(py::handle indptr, py::handle input, py::handle output, int num_threads) {
  const propagate::Graph graph{get_data_ptr<int64_t>(indptr), nullptr, nullptr,
                               get_size(indptr, 0) - 1,       0,       get_size(input, 0)};
  const auto input_data = get_data_ptr<float>(input), output_data = get_data_ptr<float>(output);
  py::gil_scoped_release release_gil;
  kKernel(graph, input_data, output_data, num_threads);
}

void normalize_edges(py::handle indptr, py::handle indices, py::handle edge_ids,
                     py::handle edge_weight, py::handle values, int64_t num_users,
                     int num_threads) {
  const propagate::Graph graph = read_graph(indptr, indices, py::none(), num_users);
  const auto ids = get_data_ptr<int32_t>(edge_ids);
  const auto weights = get_data_ptr<float>(edge_weight), output = get_data_ptr<float>(values);
  const int64_t num_edges = get_size(edge_weight, 0);
  py::gil_scoped_release release_gil;
  propagate::normalize_edges(graph, ids, weights, num_edges, output, num_threads);
}

void apply_linear(py::handle input, py::handle weight, py::handle addend, py::handle saved_input,
                  py::handle output, py::handle grad_weight, int num_threads) {
  const linear::Problem problem{get_data_ptr<float>(input),  get_data_ptr<float>(weight),
                                get_data_ptr<float>(addend), get_data_ptr<float>(saved_input),
                                get_data_ptr<float>(output), get_data_ptr<float>(grad_weight),
                                get_size(input, 0),          get_size(input, 1)};
  py::gil_scoped_release release_gil;
  linear::run(problem, num_threads);
}

inline void bind_graph(py::module_& module) {
  module.def("propagate", propagate_layers);
  module.def("edge_dot", compute_edge_dot);
  module.def("edge_softmax", transform_entries<propagate::compute_edge_softmax>);
  module.def("broadcast_row_sums", transform_entries<propagate::broadcast_row_sums>);
  module.def("normalize_edges", normalize_edges);
  module.def("apply_linear", apply_linear);
}

}  // namespace
}  // namespace fastmb
