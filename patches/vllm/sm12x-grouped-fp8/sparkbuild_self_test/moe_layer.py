"""A whole NVFP4 MoE layer: its inputs as vLLM lays them out, and its output by plain torch."""

from dataclasses import dataclass

import torch

from .block_scaled import E2M1, blocked

# For any one token, as a share of its output's size. Rounding gives under 0.01, and a lost K tile
# over 0.2. Between them is room for a last bit that moves an FP4 activation by a whole step.
TOLERANCE = 0.08
BLOCK = 16  # Elements for each scale.
LARGEST_FP4 = 6.0
LARGEST_FP8 = 448.0
# What the blocks' scales are multiplied by. Each differs from 1, so that a lost one shows.
INPUT_SCALE = 32.0
INNER_SCALE = 8.0
TYPICAL_WEIGHT = 2.9  # The root mean square of those that _experts makes.


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    experts: int
    top_k: int
    hidden: int
    inner: int
    activation: str = "Swiglu"  # By FlashInfer's name.


CASES = (
    Case("one K tile", 70, 4, 2, 128, 64),
    Case("one token", 1, 8, 4, 256, 128),
    Case("an odd number of K tiles", 150, 6, 2, 704, 320),
    Case("no gate", 40, 6, 2, 256, 384, "Relu2"),
    Case("many K tiles", 33, 8, 4, 3072, 1024),
    Case("several tiles for each expert", 700, 5, 3, 512, 256),
    Case("mostly empty experts", 4, 256, 8, 384, 192),
    # Far more tiles than any GPU has SMs, so that each block replaces its descriptors.
    Case("many experts for each block", 300, 256, 8, 512, 192),
)


@dataclass(frozen=True)
class Packed:
    """A matrix in NVFP4, or one for each expert."""

    codes: torch.Tensor  # Two in each byte.
    scales: torch.Tensor  # e4m3

    def values(self) -> torch.Tensor:
        both = torch.stack([self.codes & 15, self.codes >> 4], dim=-1).flatten(-2)
        elements = E2M1.to(both.device)[both.int()]
        return elements * self.scales.float().repeat_interleave(BLOCK, dim=-1)

    def of_expert(self, expert: int) -> "Packed":
        return Packed(self.codes[expert], self.scales[expert])

    def blocked_scales(self) -> torch.Tensor:
        """As bytes, in the order in which the kernels read them."""
        as_bytes = self.scales.view(torch.uint8)
        matrices = as_bytes.reshape(-1, *as_bytes.shape[-2:])
        ordered = torch.stack([blocked(matrix) for matrix in matrices])
        return ordered.reshape(*as_bytes.shape[:-2], -1, as_bytes.shape[-1])


@dataclass(frozen=True)
class Layer:
    case: Case
    tokens: torch.Tensor
    routes: torch.Tensor  # Each token's experts.
    shares: torch.Tensor  # How much of each it takes.
    first: Packed
    second: Packed
    first_alphas: torch.Tensor  # What each expert's product is multiplied by.
    second_alphas: torch.Tensor


def quantise(matrix: torch.Tensor, scale: float) -> Packed:
    """Its values are `scale` times the matrix's, rounded to the nearest, with ties to even."""
    blocks = matrix.float().unflatten(-1, (-1, BLOCK))
    wanted = blocks.abs().amax(dim=-1) * scale / LARGEST_FP4
    scales = wanted.clamp(max=LARGEST_FP8).to(torch.float8_e4m3fn)
    factors = (scale / scales.float()).nan_to_num(posinf=0)
    scaled = (blocks * factors.unsqueeze(-1)).flatten(-2)
    sizes = E2M1[:8].to(matrix.device)
    halfway = (sizes[1:] + sizes[:-1]) / 2
    below = torch.bucketize(scaled.abs(), halfway)
    above = torch.bucketize(scaled.abs(), halfway, right=True)
    nearest = torch.where(below % 2 == 0, below, above)
    codes = (nearest + 8 * (scaled < 0)).to(torch.uint8)
    return Packed(codes[..., ::2] | codes[..., 1::2] << 4, scales)


def _experts(count: int, rows: int, depth: int, random: torch.Generator) -> Packed:
    def random_bytes(low: int, high: int, columns: int) -> torch.Tensor:
        shape = (count, rows, columns)
        return torch.randint(
            low, high, shape, generator=random, dtype=torch.uint8, device=random.device
        )

    scales = random_bytes(0x28, 0x41, depth // BLOCK)  # From 0.25 to 2.
    return Packed(random_bytes(0, 256, depth // 2), scales.view(torch.float8_e4m3fn))


def make_layer(case: Case, device: str) -> Layer:
    random = torch.Generator(device).manual_seed(case.tokens)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=random, device=device)

    def alphas(depth: int, scale: float) -> torch.Tensor:
        """These keep each GEMM's output near 1, and differ between experts."""
        own = 0.5 + torch.rand(case.experts, generator=random, device=device)
        return own / (scale * TYPICAL_WEIGHT * depth**0.5)

    popularity = normal(case.experts)  # So that the experts' groups are ragged.
    logits, routes = (normal(case.tokens, case.experts) + popularity).topk(case.top_k)
    first_rows = case.inner if case.activation == "Relu2" else 2 * case.inner
    return Layer(
        case=case,
        tokens=normal(case.tokens, case.hidden).bfloat16(),
        routes=routes.int(),
        shares=logits.softmax(dim=-1),
        first=_experts(case.experts, first_rows, case.hidden, random),
        second=_experts(case.experts, case.hidden, case.inner, random),
        first_alphas=alphas(case.hidden, INPUT_SCALE),
        second_alphas=alphas(case.inner, INNER_SCALE),
    )


def _activate(product: torch.Tensor, activation: str) -> torch.Tensor:
    if activation == "Relu2":
        return product.relu().square()
    linear, gate = product.chunk(2, dim=-1)
    return linear * torch.nn.functional.silu(gate)


def reference(layer: Layer) -> torch.Tensor:
    """In float32, and rounded wherever the real layer stores a value between two kernels."""
    tokens = quantise(layer.tokens, INPUT_SCALE).values()
    output = torch.zeros_like(tokens)
    for expert in layer.routes.unique().tolist():
        rows, places = torch.where(layer.routes == expert)
        product = tokens[rows] @ layer.first.of_expert(expert).values().T
        product = (product * layer.first_alphas[expert]).bfloat16().float()
        activated = _activate(product, layer.case.activation).bfloat16()
        inner = quantise(activated, INNER_SCALE).values()
        product = inner @ layer.second.of_expert(expert).values().T
        weights = layer.second_alphas[expert] * layer.shares[rows, places]
        output[rows] += product * weights.unsqueeze(-1)
    return output


def errors(output: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """The relative error of the whole output, and that of its worst token."""
    difference = output.float() - expected
    if not difference.isfinite().all():
        raise ArithmeticError("some of its output is missing or not finite")
    by_token = difference.norm(dim=-1) / expected.norm(dim=-1)
    return float(difference.norm() / expected.norm()), float(by_token.max())
