"""The graph ops as gather and scatter, in the inputs' dtype, differentiated by autograd."""


def get_edge_index(adjacency):
    """The (2, 2E) sources and targets of a dense users × items matrix, sorted by target."""
    num_users, num_items = adjacency.shape
    matrix = adjacency.new_zeros(num_users + num_items, num_users + num_items)
    matrix[:num_users, num_users:], matrix[num_users:, :num_users] = adjacency, adjacency.T
    return matrix.nonzero().T.flip(0)


def sum_by_target(edge_index, terms, num_nodes):
    return terms.new_zeros(num_nodes, *terms.shape[1:]).index_add(0, edge_index[1], terms)


def normalize(edge_index, edge_weight, num_nodes):
    """PyG's `gcn_norm` without self-loops."""
    scales = sum_by_target(edge_index, edge_weight, num_nodes).rsqrt().nan_to_num(posinf=0)
    return scales[edge_index[0]] * edge_weight * scales[edge_index[1]]


def spmm(edge_index, x, values):
    return sum_by_target(edge_index, values[:, None] * x.index_select(0, edge_index[0]), len(x))


def edge_dot(edge_index, x, y):
    return (x.index_select(0, edge_index[1]) * y.index_select(0, edge_index[0])).sum(1)


def edge_softmax(edge_index, scores, num_nodes):
    targets = edge_index[1]
    maxima = scores.new_zeros(num_nodes).scatter_reduce(
        0, targets, scores.detach(), "amax", include_self=False
    )
    exponentials = (scores - maxima.index_select(0, targets)).exp()
    return exponentials / sum_by_target(edge_index, exponentials, num_nodes).index_select(
        0, targets
    )


def attend(edge_index, queries, keys, x):
    scores = edge_dot(edge_index, queries, keys)
    return spmm(edge_index, x, edge_softmax(edge_index, scores, len(x)))


def propagate(edge_index, edge_weight, x, layer_weights):
    values, total = normalize(edge_index, edge_weight.to(x.dtype), len(x)), layer_weights[0] * x
    for weight in layer_weights[1:]:
        x = spmm(edge_index, x, values)
        total = total + weight * x
    return total
