"""Chooses the shapes that the tower is compiled for, and bounds its memory."""

import dataclasses
import functools
import math

import jax.numpy as jnp

from jaxllm.models.vision import Vision
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.scheduler.config import SchedulerConfig
from pallas_kernels.attention import AttentionSpec
from pallas_kernels.attention.ordered import xla_attention

PAGE = 16  # The patches of a page of the tower's keys and values.
_CHUNK = {False: 1024, True: 4096}  # The patches of one program, on a CPU and on a card.
_CHUNKS_A_BATCH, _MOST_RUNS, _FEWEST_KEPT = 4, 128, 4096
_WORD = 4


@dataclasses.dataclass(frozen=True)
class EncoderSizes:
    """Holds the limits of the tower of an engine that has these limits for its steps."""

    vision: Vision
    limits: SchedulerConfig
    hardware: Hardware
    dtype: str
    fixed_order: bool
    text_layers: int

    @functools.cached_property
    def largest_view(self) -> int:
        """The most tokens of one view that the engine takes."""
        most = min(self.vision.processor.largest_view, self.limits.max_model_len)
        return max(most, _CHUNKS_A_BATCH * self.buckets[-1] // self.patches_a_token)

    @property
    def largest_two_way(self) -> int:
        """The most tokens that any step can run, even one that keeps every layer's residual."""
        return self.limits.token_budget(self.text_layers)

    @property
    def patches_a_token(self) -> int:
        return self.vision.tower.geometry.merge**2

    @functools.cached_property
    def buckets(self) -> tuple[int, ...]:
        """The counts of patches that chunks are padded to. A view of any size is cut into those."""
        chunk = -(-_CHUNK[self.hardware.is_gpu] // self.patches_a_token)
        tokens = min(chunk, self.limits.token_buckets[-1])
        shares = (1,) if self.fixed_order or self.hardware.native else (4, 2, 1)
        return tuple(sorted({-(-tokens // share) * self.patches_a_token for share in shares}))

    @property
    def pages(self) -> int:
        """The pages for one layer's keys and values, which bound a batch of views."""
        window = self.vision.tower.geometry.window
        # Each window starts a page. All but the one in a corner have a whole side.
        full = math.gcd(PAGE, window * self.patches_a_token) if window else PAGE
        return self.largest_view * self.patches_a_token // full + 2

    @property
    def kept_tokens(self) -> int:
        """How many of the tower's results stay on the device, for other prompts to use."""
        batch = self.pages * PAGE // self.patches_a_token
        return batch + max(self.limits.token_buckets[-1], _FEWEST_KEPT)

    @functools.cached_property
    def spec(self) -> AttentionSpec:
        dims = self.vision.tower.dimensions
        return AttentionSpec(
            kv_heads=dims.kv_heads,
            group=dims.heads // dims.kv_heads,
            # A card's kernels need a multiple of 16, so zeros fill up a head of 72.
            head_dim=dims.head_dim + (0 if self.hardware.native else -dims.head_dim % 16),
            page_size=PAGE,
            max_seqs=min(_MOST_RUNS, self.buckets[-1] // self.patches_a_token),
            dtype=self.dtype,
            scale=dims.attention_scale,
            causal=False,
            fixed_order=self.fixed_order,
        )

    @property
    def bytes(self) -> int:
        """Bounds all that pictures need on a device, the tower's weights included."""
        vision, tower = self.vision, self.vision.tower
        row = len(tower.mergers) * vision.width * jnp.dtype(self.dtype).itemsize
        # Two steps are in flight, and the rows of one are copied as they are filled in.
        results = (self.kept_tokens + 3 * self.limits.token_buckets[-1]) * row
        return sum(vision.weight_bytes) + results + self.batch_bytes + self.temporary_bytes

    @property
    def batch_bytes(self) -> int:
        """Bounds what a batch of views holds between programs."""
        tower, spec = self.vision.tower, self.spec
        # A chunk that has `max_seqs` windows ends early, and may be half padding.
        patches = self.pages * PAGE * (2 if tower.windowed else 1) + self.buckets[-1]
        each = _WORD * (tower.dimensions.hidden + 16) + 3 * tower.geometry.patch**2
        if not tower.layers:
            return patches * each
        value = _WORD if self.hardware.native else spec.value_bytes
        each += spec.head_dim * (_WORD + value * spec.heads)
        return patches * each + self.pages * spec.page_bytes

    @property
    def temporary_bytes(self) -> int:
        """Bounds what one of the tower's programs holds while it runs."""
        tower, spec, chunk = self.vision.tower, self.spec, self.buckets[-1]
        dims, pixels = tower.dimensions, 3 * tower.geometry.patch**2
        width = 5 * dims.mlp_width + 8 * spec.heads * spec.head_dim + 4 * pixels
        width += 4 * self.vision.width // self.patches_a_token
        # Any kernel may have to give way to XLA's attention, and XLA may widen the matrices.
        attention = xla_attention(spec, self.hardware.is_gpu).temporary_bytes(chunk)
        attention = (attention + _WORD * spec.max_seqs * self.pages) * bool(tower.layers)
        return _WORD * chunk * width + attention + 2 * max(self.vision.weight_bytes)
