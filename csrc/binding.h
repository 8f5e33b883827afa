// Reads tensors through their Python interface, so that no module links libtorch and one build
// serves every torch release. Pointers are not validated here: fastmb/ops checks dtype, device,
// shape and strides first.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <stdexcept>

#include "propagate.h"

namespace fastmb {

namespace py = pybind11;

// Returns null if `tensor` is None.
template <class T>
T* get_data_ptr(py::handle tensor) {
  if (tensor.is_none()) return nullptr;
  return reinterpret_cast<T*>(tensor.attr("data_ptr")().cast<std::uintptr_t>());
}

inline int64_t get_size(py::handle tensor, int axis) {
  return tensor.attr("size")(axis).cast<int64_t>();
}

inline DType get_dtype(py::handle tensor) {
  const std::string dtype = py::str(tensor.attr("dtype"));
  if (dtype == "torch.float32") return DType::kFloat32;
  return dtype == "torch.bfloat16" ? DType::kBFloat16 : DType::kFloat16;
}

// A (users, items) pair of tensors. Both pointers are null for None.
inline EmbeddingPair read_pair(py::handle pair) {
  if (pair.is_none()) return {};
  return {get_data_ptr<void>(pair[py::int_(0)]), get_data_ptr<void>(pair[py::int_(1)])};
}

// `values` may be None.
inline propagate::Graph read_graph(py::handle indptr, py::handle indices, py::handle values,
                                   int64_t num_users) {
  return {get_data_ptr<int64_t>(indptr),       get_data_ptr<int32_t>(indices),
          get_data_ptr<float>(values),         num_users,
          get_size(indptr, 0) - 1 - num_users, get_size(indices, 0)};
}

// `input`, `output`, `scratch` and each of `addends` are (users, items) pairs of tensors.
inline propagate::Problem read_propagation(py::handle graph, py::handle input, py::handle addends,
                                           py::handle output, py::handle scratch,
                                           const std::vector<float>& layer_weights) {
  propagate::Addends addend_tables{};
  for (py::handle pair : addends) {
    if (addend_tables.count == propagate::kMaxAddends)
      throw std::invalid_argument("len(addends) exceeds kMaxAddends");
    addend_tables.tables[addend_tables.count++] = read_pair(pair);
  }
  const py::object users = input[py::int_(0)];
  return {read_graph(graph.attr("indptr"), graph.attr("indices"), graph.attr("values"),
                     get_size(users, 0)),
          read_pair(input),
          read_pair(output),
          read_pair(scratch),
          addend_tables,
          get_dtype(users),
          get_size(users, 1),
          layer_weights};
}

// `x` and `y` are (users, items) pairs of tensors.
inline propagate::EdgeDot read_edge_dot(py::handle indptr, py::handle indices, py::handle x,
                                        py::handle y, py::handle output) {
  const py::object users = x[py::int_(0)];
  return {read_graph(indptr, indices, py::none(), get_size(users, 0)),
          read_pair(x),
          read_pair(y),
          get_data_ptr<float>(output),
          get_dtype(users),
          get_size(users, 1)};
}

}  // namespace fastmb
