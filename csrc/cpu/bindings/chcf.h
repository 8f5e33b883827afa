// Python bindings of the CHCF loss.
#pragma once

#include "../chcf.h"
#include "../chcf_scores.h"
#include "pairs.h"

namespace fastmb {
namespace {

chcf::LossOperand read_operand(py::handle operand) {
  const py::object bounds = operand.attr("bounds");
  return {get_data_ptr<float>(operand.attr("emb")), get_data_ptr<float>(bounds),
          get_data_ptr<float>(operand.attr("emb_grad")),
          get_data_ptr<float>(operand.attr("bounds_grad")), get_size(bounds, 0)};
}

chcf::Options read_options(py::handle options) {
  const auto penalty = options.attr("penalty").cast<std::string>();
  return {options.attr("behavior_weights").cast<std::vector<float>>(),
          options.attr("alpha").cast<float>(),
          options.attr("negative_weight").cast<float>(),
          penalty == "square" ? Penalty::kSquare
                              : (penalty == "linear" ? Penalty::kLinear : Penalty::kExp),
          options.attr("hinge").cast<bool>(),
          options.attr("clamp_scores").cast<bool>()};
}

chcf::Problem read_loss_problem(py::handle problem) {
  const py::object users = problem.attr("users"), emb = users.attr("emb");
  return {read_operand(users),
          read_operand(problem.attr("items")),
          emb.is_none() ? 0 : get_size(emb, 1),
          read_pairs(problem.attr("positives"), "positives"),
          read_options(problem.attr("options")),
          get_data_ptr<float>(problem.attr("row_weights")),
          get_data_ptr<float>(problem.attr("loss"))};
}

void chcf_loss(py::handle loss_problem, int num_threads) {
  const chcf::Problem problem = read_loss_problem(loss_problem);
  py::gil_scoped_release release_gil;
  chcf::run(problem, num_threads);
}

void chcf_loss_from_scores(py::handle scores, py::handle grad_scores, py::handle loss_problem,
                           int num_threads) {
  const chcf::Problem problem = read_loss_problem(loss_problem);
  const chcf::from_scores::Scores block{get_data_ptr<float>(scores),
                                        get_data_ptr<float>(grad_scores)};
  py::gil_scoped_release release_gil;
  chcf::from_scores::run(problem, block, num_threads);
}

inline void bind_chcf(py::module_& module) {
  module.def("chcf_loss", chcf_loss);
  module.def("chcf_loss_from_scores", chcf_loss_from_scores);
}

}  // namespace
}  // namespace fastmb
