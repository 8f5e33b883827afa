"""Plain PyTorch baselines for fastmb's ops, each in its fastest known variant."""

import warnings

import torch
import torch.nn.functional as F


def get_observed_indices(positives):
    """Return one (user indices, item indices) pair of tensors per behaviour of `positives`."""
    user, entry = positives.arrays.get_entry_indices("positives")
    item, masks = positives.indices[entry].long(), positives.masks[entry]
    behavior_masks = [(masks >> k & 1).bool() for k in range(positives.num_behaviors)]
    return [(user[mask], item[mask]) for mask in behavior_masks]


def get_penalty_function(options):
    return {"square": torch.square, "linear": torch.positive, "exp": torch.expm1}[
        options["penalty"]
    ]


def compute_negative_loss(
    user_emb, item_emb, user_bounds, item_bounds, alpha, weights, penalty=torch.square
):
    """Return the loss with every pair treated as unobserved."""
    scores = (user_emb @ item_emb.T).relu()
    return sum(
        weight * penalty((scores - alpha * torch.outer(user_bound, item_bound)).relu()).sum()
        for weight, user_bound, item_bound in zip(
            weights, user_bounds.T, item_bounds.T, strict=True
        )
    )


def compute_chunked_loss(
    tensors, observed, options, compute_chunk_loss=compute_negative_loss, chunk_size=None
):
    """Return the loss on clamped scores, and write the gradients to `.grad` of `tensors`.

    Every pair is first treated as unobserved, which needs no B × V mask, and the observed ones are
    then corrected. Each `chunk_size` items have their own backward pass and stay in cache.
    """
    user_emb, item_emb, user_bounds, item_bounds = tensors
    alpha, penalty = options["alpha"], get_penalty_function(options)
    weights = tuple(options["negative_weight"] * weight for weight in options["behavior_weights"])
    total, grads = 0, []
    chunk_size = chunk_size or len(item_emb)
    for chunk in zip(
        item_emb.detach().split(chunk_size), item_bounds.detach().split(chunk_size), strict=True
    ):
        chunk_emb, chunk_bounds = (tensor.requires_grad_() for tensor in chunk)
        loss = compute_chunk_loss(
            user_emb, chunk_emb, user_bounds, chunk_bounds, alpha, weights, penalty
        )
        loss.backward()
        total = total + loss.detach()
        grads.append((chunk_emb.grad, chunk_bounds.grad))
    item_emb.grad, item_bounds.grad = (torch.cat(parts) for parts in zip(*grads, strict=True))

    correction = compute_positive_correction(tensors, observed, options, sparse=True)
    correction.backward()
    return total + correction.detach()


def compute_positive_correction(tensors, observed, options, sparse=False):
    """Return the observed pairs' positive terms minus their negative terms."""
    user_emb, item_emb, user_bounds, item_bounds = tensors
    alpha, negative_weight, total = options["alpha"], options["negative_weight"], 0
    penalty = get_penalty_function(options)
    for k, (user, item) in enumerate(observed):
        user_rows = user_emb.index_select(0, user)
        scores = (user_rows * F.embedding(item, item_emb, sparse=sparse)).sum(1).relu()
        bound = user_bounds[:, k].index_select(0, user) * item_bounds[:, k].index_select(0, item)
        positive_terms = penalty((bound - scores).relu())
        terms = positive_terms - negative_weight * penalty((scores - alpha * bound).relu())
        total = total + options["behavior_weights"][k] * terms.sum()
    return total


def compute_corrected_loss(tensors, observed, options):
    """Return the loss over all B × V pairs, as the negative loss plus the positive correction."""
    weights = [options["negative_weight"] * weight for weight in options["behavior_weights"]]
    negative_loss = compute_negative_loss(*tensors, options["alpha"], weights)
    return negative_loss + compute_positive_correction(tensors, observed, options)


def compute_masked_loss(tensors, masks, options):
    """Return the same loss from (B, V) behaviour masks."""
    user_emb, item_emb, *bounds = tensors
    return compute_loss_from_scores(user_emb @ item_emb.T, *bounds, masks, options)


def compute_dense_loss(criterion, user_emb, item_emb, positives):
    """Compute `CHCFLoss.forward` over all B × V pairs at once."""
    user_bounds = F.embedding(positives.rows, criterion.user_bounds, sparse=criterion.sparse)
    tensors = (user_emb, item_emb, user_bounds, criterion.item_bounds)
    return compute_corrected_loss(
        tensors, get_observed_indices(positives), criterion.options._asdict()
    )


def build_dense_masks(positives):
    """Return (B, V) uint8 behaviour masks."""
    user, entry = positives.arrays.get_entry_indices("positives")
    masks = torch.zeros(positives.shape, dtype=torch.uint8, device=user.device)
    masks[user, positives.indices[entry]] = positives.masks[entry].byte()
    return masks


def compute_loss_from_scores(scores, user_bounds, item_bounds, masks, options):
    """Return the loss of (B, V) `scores`, clamped, with the square penalty."""
    scores, total = scores.relu(), 0
    for k, weight in enumerate(options["behavior_weights"]):
        bound = torch.outer(user_bounds[:, k], item_bounds[:, k])
        positive_terms = (bound - scores).relu().square()
        negative_terms = (scores - options["alpha"] * bound).relu().square()
        terms = torch.where(
            masks & 1 << k != 0, positive_terms, options["negative_weight"] * negative_terms
        )
        total = total + weight * terms.sum()
    return total


def split_exclusions(exclude, chunk_size):
    """Return, per chunk of `chunk_size` users, the flat offsets of its excluded scores."""
    user, item = get_observed_indices(exclude)[0]
    offsets = user % chunk_size * exclude.num_items + item
    return [offsets[user // chunk_size == n] for n in range(-(-len(exclude) // chunk_size))]


def iter_score_chunks(user_emb, item_emb, exclusions, chunk_size):
    buffer = user_emb.new_empty(min(chunk_size, len(user_emb)), len(item_emb))
    for chunk, offsets in zip(user_emb.split(chunk_size), exclusions, strict=True):
        scores = torch.mm(chunk, item_emb.T, out=buffer[: len(chunk)])
        scores.view(-1).index_fill_(0, offsets, -torch.inf)
        yield scores


def make_top_k(user_emb, item_emb, k, exclude, chunk_size):
    """Return a function that runs GEMM and `topk`, with precomputed exclusion offsets."""
    exclusions = split_exclusions(exclude, chunk_size)

    def run_top_k():
        results = [s.topk(k) for s in iter_score_chunks(user_emb, item_emb, exclusions, chunk_size)]
        return (
            results[0] if len(results) == 1 else tuple(map(torch.cat, zip(*results, strict=True)))
        )

    return run_top_k


def make_rank_of(user_emb, item_emb, targets, exclude, chunk_size):
    """Return a function that runs GEMM and counts, with precomputed exclusion offsets."""
    exclusions = split_exclusions(exclude, chunk_size)

    def run_rank_of():
        chunks = iter_score_chunks(user_emb, item_emb, exclusions, chunk_size)
        parts = zip(chunks, targets[:, None].split(chunk_size), strict=True)
        # Comparing in place keeps the counts in floats, which sum fastest.
        return torch.cat([scores.ge_(scores.gather(1, t)).sum(1) for scores, t in parts]).long()

    return run_rank_of


class _SymmetricProduct(torch.autograd.Function):
    """A product with a symmetric matrix, whose backward pass is the same product."""

    @staticmethod
    def forward(ctx, x, product):
        ctx.product = product
        return product(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.product(grad.contiguous()), None


def get_stacked_csr(graph):
    """Return the int32 `indptr` and `indices` of `graph`, with item nodes after user nodes."""
    item_indices, user_indices = graph.indices.tensor_split(2)
    return graph.indptr.int(), torch.cat([item_indices + graph.num_users, user_indices])


def make_propagation_layer(graph, method, edge_dropout=0, dtype=torch.float32):
    """Return the function x ↦ Â x, for x of shape (num_users + num_items, dim)."""
    values = graph.get_arrays(torch.float32).values.to(dtype)
    if edge_dropout:
        values = values * F.dropout(values.new_ones(graph.num_edges), edge_dropout)[graph.edge_ids]
    return make_csr_layer(*get_stacked_csr(graph), values, method)


def make_weighted_layer_builder(graph, method):
    """Return a function from `edge_weight` to a layer, with the graph structure precomputed."""
    indptr, nodes = get_stacked_csr(graph)
    rows = torch.repeat_interleave(indptr.diff())

    def build_layer(edge_weight):
        weights = edge_weight.index_select(0, graph.edge_ids)
        degrees = torch.segment_reduce(weights, "sum", offsets=indptr, unsafe=True)
        scales = degrees.rsqrt_().nan_to_num_(posinf=0)
        values = weights.mul_(scales.index_select(0, rows)).mul_(scales.index_select(0, nodes))
        return make_csr_layer(indptr, nodes, values, method)

    return build_layer


def make_csr_layer(indptr, nodes, values, method):
    def sum_bags(x):
        return F.embedding_bag(
            nodes,
            x.detach(),
            indptr,
            mode="sum",
            per_sample_weights=values,
            include_last_offset=True,
        )

    if method == "embedding_bag":
        return lambda x: _SymmetricProduct.apply(x, sum_bags)
    num_nodes = len(indptr) - 1
    with warnings.catch_warnings(action="ignore"):
        matrix = torch.sparse_csr_tensor(indptr, nodes, values, (num_nodes, num_nodes))
    if method == "CSR, symmetric backward":
        return lambda x: _SymmetricProduct.apply(x, matrix.matmul)
    coo = matrix.to_sparse_coo().coalesce()
    if method == "torch.sparse.mm":
        return lambda x: torch.sparse.mm(coo, x)
    from torch_geometric.nn import LGConv

    conv, edge_index = LGConv(normalize=False), coo.indices().long()
    return lambda x: conv(x, edge_index, coo.values())


def run_cascade(model, layer_functions, dtype=torch.float32):
    """Compute `model()` with `layer_functions` and embeddings of type `dtype`."""
    sizes = [model.num_users, model.num_items]
    x, total = torch.cat([model.user_embedding.weight, model.item_embedding.weight]).to(dtype), None
    for k, (layer, num_layers) in enumerate(zip(layer_functions, model.layers, strict=True)):
        if k:
            user_emb, item_emb = x.split(sizes)
            user_weight, item_weight = model.user_transforms[k - 1], model.item_transforms[k - 1]
            x = torch.cat([user_emb @ user_weight.to(dtype), item_emb @ item_weight.to(dtype)])
        block = x
        for _ in range(num_layers):
            x = layer(x)
            block = block + x
        x = block / (num_layers + 1)
        total = x if total is None else total + x
    return total.split(sizes)
