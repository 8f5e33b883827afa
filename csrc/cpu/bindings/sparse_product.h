// Python bindings of the sparse product. Each matrix is a Python `Csr`.
#pragma once

#include "../../binding.h"
#include "../sparse_product.h"

namespace fastmb {
namespace {

sparse_product::Csr read_csr(py::handle matrix) {
  const py::object indptr = matrix.attr("indptr"), indices = matrix.attr("indices");
  return {get_data_ptr<int64_t>(indptr),
          get_data_ptr<int32_t>(indices),
          get_data_ptr<float>(matrix.attr("values")),
          get_size(indptr, 0) - 1,
          matrix.attr("num_columns").cast<int64_t>(),
          get_size(indices, 0)};
}

void select_product_top_k(py::handle left, py::handle right, py::handle exclude,
                          py::handle column_scales, py::handle scores, py::handle columns,
                          int num_threads) {
  const sparse_product::Product product{read_csr(left), read_csr(right)};
  const sparse_product::TopK output{get_data_ptr<float>(column_scales), read_csr(exclude),
                                    get_data_ptr<float>(scores), get_data_ptr<int32_t>(columns),
                                    get_size(scores, 1)};
  py::gil_scoped_release release_gil;
  sparse_product::select_top_k(product, output, num_threads);
}

template <class T, auto kernel>
void reduce_product_entries(py::handle left, py::handle right, py::handle pattern,
                            py::handle output, int num_threads) {
  const sparse_product::Product product{read_csr(left), read_csr(right)};
  const sparse_product::Csr entries = read_csr(pattern);
  T* output_data = get_data_ptr<T>(output);
  py::gil_scoped_release release_gil;
  kernel(product, entries, output_data, num_threads);
}

inline void bind_sparse_product(py::module_& module) {
  module.def("select_product_top_k", select_product_top_k);
  module.def("sample_product", reduce_product_entries<float, sparse_product::sample_entries>);
  module.def("find_largest_terms",
             reduce_product_entries<int32_t, sparse_product::find_largest_terms>);
}

}  // namespace
}  // namespace fastmb
