"""The models as their papers write them, with whole matrices and loops. They share only weights with ours."""

import math

import torch
from torch.nn import functional as F


def gated(layer, tiles):
    """(tiles, branches)"""
    return layer.score(torch.tanh(layer.content(tiles)) * torch.sigmoid(layer.gate(tiles))).softmax(0)


def nystrom(layer, tokens):
    """Return the output, and the whole attention matrix averaged over heads."""
    count, dim = tokens.shape
    landmarks, width = dim // 2, dim // 8
    padded = torch.cat([tokens.new_zeros(-count % landmarks, dim), layer.norm(tokens)])
    query, key, value = (part.reshape(-1, 8, width).transpose(0, 1) for part in layer.qkv(padded).chunk(3, 1))
    query = query / math.sqrt(width)
    mean_query, mean_key = (torch.stack([run.mean(1) for run in part.chunk(landmarks, 1)], 1) for part in (query, key))
    middle = (mean_query @ mean_key.mT).softmax(2)
    inverse = middle.mT / (middle.sum(2).max() * middle.sum(1).max())
    one = torch.eye(landmarks)
    for _ in range(6):
        both = middle @ inverse
        inverse = inverse @ (13 * one - both @ (15 * one - both @ (7 * one - both))) / 4
    attention = (query @ mean_key.mT).softmax(2) @ inverse @ (mean_query @ key.mT).softmax(2)
    windows = F.pad(value, (0, 0, 16, 16)).unfold(1, 33, 1)
    heads = attention @ value + (windows * layer.filters[:, None, None]).sum(3)
    return layer.out[0](heads.transpose(0, 1).flatten(1))[-count:], attention.mean(0)[-count:, -count:]


def instance_loss(heads, tiles, attention, label, subtyping):
    """`attention` is (tiles, classes)."""
    count = min(8, len(tiles) // 2)

    def svm(head, rows, targets):
        targets = torch.tensor(targets)
        return F.cross_entropy(head(tiles[rows]) + 1 - F.one_hot(targets, 2), targets)

    total = 0
    for index, head in enumerate(heads):
        order = attention[:, index].argsort(descending=True)
        if index == label:
            total += svm(head, torch.cat([order[:count], order[-count:]]), [1] * count + [0] * count)
        elif subtyping:
            total += svm(head, order[:count], [0] * count)
    return total / len(heads) if subtyping else total


def cross_entropy(logits, label, smoothing=0.0):
    return F.cross_entropy(logits, torch.tensor(label), label_smoothing=smoothing)


def plain(logits, label):
    return logits, cross_entropy(logits, label)


def mean(model, bag, label):
    return plain(model.head(bag.sum(0) / len(bag)), label)


def maximum(model, bag, label):
    return plain(model.head(bag.max(0).values), label)


def wise(model, bag, label):
    return plain(model.head((gated(model.attention, bag) * bag).sum(0)), label)


def abmil(model, bag, label):
    return wise(model, model.project[0](bag).relu(), label)


def clam(model, bag, label):
    tiles = model.project[0](bag).relu()
    attention = gated(model.attention, tiles).expand(-1, model.head.out_features)
    logits = model.head(attention.T @ tiles).diagonal()
    instances = instance_loss(model.instance_loss.heads, tiles, attention, label, model.subtyping)
    return logits, 0.7 * cross_entropy(logits, label) + 0.3 * instances


def transmil(model, bag, label):
    tiles = model.project[0](bag).relu()
    side = math.ceil(math.sqrt(len(tiles)))
    tokens = torch.cat([model.class_token, tiles, tiles[: side**2 - len(tiles)]])
    tokens = tokens + nystrom(model.first, tokens)[0]
    grid = tokens[1:].T.reshape(512, side, side)
    grid = grid + sum(F.conv2d(grid, c.weight, c.bias, padding="same", groups=512) for c in model.positions.children())
    tokens = torch.cat([tokens[:1], grid.flatten(1).T])
    tokens = tokens + nystrom(model.second, tokens)[0]
    return plain(model.head(tokens[0]), label)


def dtfd(model, bag, label):
    homes = torch.randperm(len(bag), generator=torch.Generator().manual_seed(0)) % 4
    parts = [model.project[0](bag[homes == home]).relu() for home in range(4)]
    pooled = torch.stack([(gated(model.first_attention, part) * part).sum(0) for part in parts])
    logits, second = wise(model.second, pooled.detach(), label)
    return logits, second + sum(cross_entropy(model.first_head(row), label) for row in pooled) / 4


def dsmil(model, bag, label):
    scores = model.tile_head(bag)
    queries = model.query[2](model.query[0](bag).relu()).tanh()
    pooled = [(queries @ queries[column.argmax()] / math.sqrt(128)).softmax(0) @ bag for column in scores.T]
    chances = model.bag_head(torch.cat(pooled)).sigmoid()
    target = F.one_hot(torch.tensor(label), len(chances)).to(bag)
    loss = F.binary_cross_entropy(chances, target) + F.binary_cross_entropy(scores.max(0).values.sigmoid(), target)
    return (chances / chances.sum()).log(), loss / 2


def wikg(model, bag, label):
    tiles = F.leaky_relu(model.project[0](bag))
    tiles = (tiles + tiles.mean(0)) / 2
    heads, tails = model.to_head(tiles), model.to_tail(tiles)
    nodes = []
    for head in heads:
        scores, rows = (tails @ head / math.sqrt(512)).topk(6)
        pairs = zip(scores.softmax(0), tails[rows], strict=True)
        strengths = torch.stack([tail @ torch.tanh(head + p * tail + (1 - p) * head) for p, tail in pairs])
        message = strengths.softmax(0) @ tails[rows]
        nodes.append(F.leaky_relu(model.of_sum(head + message)) + F.leaky_relu(model.of_product(head * message)))
    return plain(model.classify(torch.stack(nodes).mean(0)), label)


def hagmil(model, levels, label, top):
    """`levels` are finest first, and the children of row i are rows 4i to 4i + 3."""
    rows, loss = torch.arange(len(levels[2])), 0
    for level in (2, 1, 0):
        network, tiles, summaries = model.networks[level], levels[level][rows], []
        for block in network.blocks:
            tiles = block.project(tiles)
            tiles = 1.7596 * tiles + nystrom(block.mix_tiles, tiles)[0]
            embeddings = F.gelu(block.embed[0](block.norm(tiles)))
            attention = gated(block.attention, embeddings)
            summaries.append(block.summarise(block.norm((attention * tiles).sum(0))))
        logits = network.head(network.mix(torch.stack(summaries, 1))[:, 0])
        heads = model.instance_losses[level].heads
        instances = instance_loss(heads, embeddings, attention.expand(-1, len(heads)), label, model.subtyping)
        loss += (cross_entropy(logits, label, 0.1 if level else 0) + instances) / 2
        best = rows[attention[:, 0].argsort(descending=True)[:top]]
        rows = (4 * best[:, None] + torch.arange(4)).flatten()
    return logits, loss


ORACLES = {
    "mean": mean,
    "max": maximum,
    "wise": wise,
    "abmil": abmil,
    "clam_sb": clam,
    "clam_mb": clam,
    "transmil": transmil,
    "dtfd": dtfd,
    "dsmil": dsmil,
    "wikg": wikg,
}
