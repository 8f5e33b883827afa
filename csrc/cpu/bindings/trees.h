// Python binding of the tree ensemble.
#pragma once

#include "../../binding.h"
#include "../trees.h"

namespace fastmb {
namespace {

void evaluate_trees(py::handle ensemble, py::handle features, py::handle output, int num_threads) {
  const py::object thresholds = ensemble.attr("thresholds");
  const trees::Ensemble tree_arrays{get_data_ptr<int32_t>(ensemble.attr("split_features")),
                                    get_data_ptr<float>(thresholds),
                                    get_data_ptr<int32_t>(ensemble.attr("left_leaves")),
                                    get_data_ptr<float>(ensemble.attr("leaf_values")),
                                    get_size(thresholds, 0),
                                    get_size(thresholds, 1)};
  const trees::Features feature_matrix{get_data_ptr<float>(features), get_size(features, 0),
                                       get_size(features, 1)};
  float* output_data = get_data_ptr<float>(output);
  py::gil_scoped_release release_gil;
  trees::run(tree_arrays, feature_matrix, output_data, num_threads);
}

inline void bind_trees(py::module_& module) { module.def("evaluate_trees", evaluate_trees); }

}  // namespace
}  // namespace fastmb
