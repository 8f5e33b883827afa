// The Python functions of the CUDA kernels. `Launch(device_index, stream)` starts the kernels.
#pragma once

#include "../binding.h"
#include "edge_dot.cuh"
#include "edge_softmax.cuh"
#include "linear.cuh"
#include "normalize_edges.cuh"
#include "propagate.cuh"

namespace fastmb {

inline propagate::Schedule read_schedule(py::handle tasks, py::handle long_blocks) {
  return {get_data_ptr<propagate::Task>(tasks), get_data_ptr<int32_t>(long_blocks),
          int(get_size(tasks, 0)), int(get_size(tasks, 1)),
          long_blocks.is_none() ? 0 : int(get_size(long_blocks, 0))};
}

// `scratch` is (task_totals, (user_totals, item_totals)).
inline propagate::ReductionScratch read_reduction_scratch(py::handle scratch) {
  return {get_data_ptr<float>(scratch[py::int_(0)]), {read_pair(scratch[py::int_(1)])}};
}

template <class Launch>
void propagate_layers(py::handle graph, py::handle input, py::handle addends, py::handle output,
                      py::handle scratch, const std::vector<float>& layer_weights,
                      py::handle partials, int device_index, std::uintptr_t stream) {
  const auto problem = read_propagation(graph, input, addends, output, scratch, layer_weights);
  const auto schedule = read_schedule(graph.attr("tasks"), graph.attr("long_blocks"));
  Launch launch(device_index, stream);
  dispatch_dtype(problem.dtype, [&](auto element) {
    propagate::launch_layers<decltype(element)>(problem, schedule, get_data_ptr<float>(partials),
                                                launch);
  });
}

template <class Launch>
void compute_edge_dot(py::handle indptr, py::handle indices, py::handle x, py::handle y,
                      py::handle output, py::handle tasks, int device_index,
                      std::uintptr_t stream) {
  const auto problem = read_edge_dot(indptr, indices, x, y, output);
  const auto schedule = read_schedule(tasks, py::none());
  Launch launch(device_index, stream);
  dispatch_dtype(problem.dtype, [&](auto element) {
    propagate::launch_edge_dot<decltype(element)>(problem, schedule, launch);
  });
}

template <class Launch>
void compute_edge_softmax(py::handle tasks, py::handle input, py::handle output, py::handle maxima,
                          py::handle scales, int device_index, std::uintptr_t stream) {
  Launch launch(device_index, stream);
  propagate::launch_edge_softmax(get_data_ptr<float>(input), get_data_ptr<float>(output),
                                 read_schedule(tasks, py::none()), read_reduction_scratch(maxima),
                                 read_reduction_scratch(scales), launch);
}

template <class Launch>
void broadcast_row_sums(py::handle tasks, py::handle input, py::handle output, py::handle sums,
                        int device_index, std::uintptr_t stream) {
  Launch launch(device_index, stream);
  propagate::launch_row_sums(get_data_ptr<float>(input), get_data_ptr<float>(output),
                             read_schedule(tasks, py::none()), read_reduction_scratch(sums),
                             launch);
}

template <class Launch>
void normalize_edges(py::handle indices, py::handle edge_ids, py::handle tasks,
                     py::handle edge_weight, py::handle values, py::handle scales, int device_index,
                     std::uintptr_t stream) {
  Launch launch(device_index, stream);
  propagate::launch_normalization(
      {get_data_ptr<int32_t>(edge_ids), get_data_ptr<float>(edge_weight)},
      get_data_ptr<int32_t>(indices), get_data_ptr<float>(values), read_schedule(tasks, py::none()),
      read_reduction_scratch(scales), launch);
}

// The tensors but `partials` come as (users, items) pairs.
template <class Launch>
void apply_linear(py::handle input, py::handle weight, bool transpose_weight, py::handle addend,
                  py::handle saved_input, py::handle output, py::handle grad_weight,
                  py::handle partials, int device_index, std::uintptr_t stream) {
  const py::object users = input[py::int_(0)];
  const linear::Problem problem{read_pair(input),
                                read_pair(weight),
                                read_pair(addend),
                                read_pair(saved_input),
                                read_pair(output),
                                read_pair(grad_weight),
                                get_data_ptr<float>(partials),
                                get_size(users, 0),
                                get_size(input[py::int_(1)], 0),
                                int(get_size(users, 1)),
                                partials.is_none() ? 0 : int(get_size(partials, 0)),
                                transpose_weight};
  Launch launch(device_index, stream);
  dispatch_dtype(get_dtype(users),
                 [&](auto element) { linear::launch_linear<decltype(element)>(problem, launch); });
}

template <class Launch>
void define_kernel_functions(py::module_& module) {
  module.def("propagate", propagate_layers<Launch>);
  module.def("edge_dot", compute_edge_dot<Launch>);
  module.def("edge_softmax", compute_edge_softmax<Launch>);
  module.def("broadcast_row_sums", broadcast_row_sums<Launch>);
  module.def("normalize_edges", normalize_edges<Launch>);
  module.def("apply_linear", apply_linear<Launch>);
}

}  // namespace fastmb
