// The device-independent part of the graph kernels. Propagation is
//
//   output = w0 x + w1 A x + ... + wL A^L x + addends
//          = w0 x + A (w1 x + A (... + wL A x)) + addends
//
// Horner's form makes each layer one pass, h <- w x + A h, with no activations saved between
// layers. The backward pass is the same call on A's transpose, and one hop has the weights (0, 1).
// The addends let a cascade sum its blocks without another pass.
#pragma once

#include <cstdint>
#include <vector>

namespace fastmb {

// The type of every table's elements. Sums are always in float.
enum class DType { kFloat32, kBFloat16, kFloat16 };

struct EmbeddingPair {
  void* users;
  void* items;
};

}  // namespace fastmb

namespace fastmb::propagate {

// CSR of A: the users' rows, whose entries are items, then the items' rows, whose entries are
// users. A row is an edge's target, and its entries are the sources.
struct Graph {
  const int64_t* indptr;
  const int32_t* indices;
  const float* values;
  int64_t num_users, num_items, num_entries;
};

constexpr int kMaxAddends = 3;  // MAX_ADDENDS in fastmb/ops/layers.py

struct Addends {
  EmbeddingPair tables[kMaxAddends];
  int count;
};

struct Problem {
  Graph graph;
  EmbeddingPair input, output, scratch;
  Addends addends;
  DType dtype;
  int64_t dim;
  std::vector<float> layer_weights;  // at least 2
};

// dst = x_weight x + hop_weight A src + addends. x is not read if x_weight is 0.
struct Layer {
  Graph graph;
  EmbeddingPair x, src, dst;
  Addends addends;
  int64_t dim;
  float x_weight, hop_weight;
};

// output[entry] = x[row] . y[neighbour]. `graph.values` is not read.
struct EdgeDot {
  Graph graph;
  EmbeddingPair x, y;
  float* output;
  DType dtype;
  int64_t dim;
};

// Layers alternate between the scratch and the output, so that the last writes the output.
template <class Run>
void for_each_layer(const Problem& p, Run run) {
  EmbeddingPair src = p.input;
  const int num_layers = p.layer_weights.size() - 1;
  for (int remaining = num_layers; remaining > 0; --remaining) {
    const EmbeddingPair dst = remaining % 2 ? p.output : p.scratch;
    run(Layer{p.graph, p.input, src, dst, remaining == 1 ? p.addends : Addends{}, p.dim,
              p.layer_weights[remaining - 1],
              remaining == num_layers ? p.layer_weights[num_layers] : 1.f});
    src = dst;
  }
}

}  // namespace fastmb::propagate
