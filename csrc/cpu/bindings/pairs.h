// Reads a Python `PairArrays`.
#pragma once

#include "../../binding.h"
#include "../pairs.h"

namespace fastmb {
namespace {

Pairs read_pairs(py::handle pairs, const char* argument_name) {
  const py::object indptr = pairs.attr("indptr"), indices = pairs.attr("indices");
  return {get_data_ptr<int64_t>(indptr),
          get_data_ptr<int32_t>(indices),
          get_data_ptr<uint16_t>(pairs.attr("masks")),
          get_data_ptr<int64_t>(pairs.attr("rows")),
          get_size(indptr, 0) - 1,
          get_size(indices, 0),
          argument_name};
}

}  // namespace
}  // namespace fastmb
