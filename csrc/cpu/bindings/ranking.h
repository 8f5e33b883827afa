// Python bindings of `top_k`, `rank_of` and `score_pairs`.
#pragma once

#include "../rank_of.h"
#include "../score_pairs.h"
#include "../top_k.h"
#include "pairs.h"

namespace fastmb {
namespace {

ranking::Problem read_ranking(py::handle users, py::handle items, py::handle exclude) {
  return {get_data_ptr<float>(users), get_data_ptr<float>(items), get_size(users, 0),
          get_size(items, 0),         get_size(users, 1),         read_pairs(exclude, "exclude")};
}

bool top_k(py::handle users, py::handle items, py::handle exclude, py::handle scores,
           py::handle indices, int num_threads) {
  const ranking::Problem problem = read_ranking(users, items, exclude);
  const ranking::TopKOutput output{get_data_ptr<float>(scores), get_data_ptr<int64_t>(indices),
                                   get_size(scores, 1)};
  py::gil_scoped_release release_gil;
  return ranking::top_k(problem, output, num_threads);
}

bool rank_of(py::handle users, py::handle items, py::handle exclude, py::handle targets,
             py::handle ranks, int num_threads) {
  const ranking::Problem problem = read_ranking(users, items, exclude);
  const ranking::Targets rank_targets{get_data_ptr<int64_t>(targets), get_data_ptr<int64_t>(ranks),
                                      get_size(targets, 1)};
  py::gil_scoped_release release_gil;
  return ranking::rank_of(problem, rank_targets, num_threads);
}

bool score_pairs(py::handle user_emb, py::handle item_emb, py::handle users, py::handle items,
                 py::handle scores, int num_threads) {
  const ranking::PairList pairs{
      get_data_ptr<float>(user_emb), get_data_ptr<float>(item_emb), get_size(user_emb, 0),
      get_size(item_emb, 0),         get_size(user_emb, 1),         get_data_ptr<int64_t>(users),
      get_data_ptr<int64_t>(items),  get_size(users, 0),            get_data_ptr<float>(scores)};
  py::gil_scoped_release release_gil;
  return ranking::score_pairs(pairs, num_threads);
}

inline void bind_ranking(py::module_& module) {
  module.def("top_k", top_k);
  module.def("rank_of", rank_of);
  module.def("score_pairs", score_pairs);
}

}  // namespace
}  // namespace fastmb
