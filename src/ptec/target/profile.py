"""The numbers that tune speed and memory. None of them changes a result by more than rounding."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Profile:
    """For a phone's core."""

    # Attention
    cached_score_bytes: int = 1 << 20  # Up to here, scores stay in a core's own cache between the three steps.
    blocked_score_bytes: int = 1 << 22  # One head with more goes by blocks of queries.
    least_queries: int = 256  # In a block, since each block packs the keys again.

    # Feed-forward layers
    wide_layer_bytes: int = 1 << 22  # One whose hidden tensor is larger goes by blocks of rows.
    block_bytes: int = 1 << 20
    # Enough rows that reading the weights again for each block costs nothing, and whole tiles of 4, 6 or 7.
    row_step: int = 252
    deepest_product: int = 1024  # A tile of rows this wide stays in the first cache. A wider layer goes by columns.
    hidden_block: int = 512
    column_step: int = 32  # Whole tiles of 8, 16 or 32.

    # Convolutions
    least_winograd_depth: int = 256  # Multiplications for each element read or written. With fewer, the sums cost more.
    winograd_on_inputs: bool = False  # One may hold a fill such as -9999, whose rounding error reaches its neighbours.
    least_winograd_tiles: int = 32  # In one image. With fewer, reading twice the weights takes much of the gain.
    most_depthwise_taps: int = 25  # A larger filter goes in pieces.
    most_zero_taps: float = 0.15  # The share that a filter may grow by, to read its input as wider pixels.

    # Batches of images
    batch_bytes: int = 1 << 22  # Layers that need more take a few images at a time.
    least_pixels: int = 512  # In one image, so that reading a layer's weights again for each costs nothing.

    # Cutting delegates
    cut_bytes: int = 1 << 15  # A cut must save this much working memory.
    delegate_weight_bytes: int = 1 << 23  # A delegate may have this much, which is held twice while it loads.

    # Choosing between two forms
    widest_dot: int = 4096  # A row up to this wide is summed by a product with ones.
    most_patch_bytes: int = 1 << 26  # Of a convolution that runs as a product, since its weights vary.
    least_window_bytes: int = 1 << 12  # A smaller window is copied out and back, not written through.
    free_constant_bytes: int = 1 << 18  # A folded result may be this large whatever it is made from.
    most_unrolled_taps: int = 4  # In a weighted sum along an axis.
    most_padding_slices: int = 4  # Wider padding by reflection or replication is looked up.
    most_pixel_copies: int = 8  # A larger factor of nearest resizing is looked up.
    most_compared: int = 16  # With up to so many candidates, comparing with each beats a search.
    few_channels: int = 4  # Up to here, finding a grid's pixels costs more than the kernel's loop over them.
    longest_direct_transform: int = 128  # A longer Fourier transform is factored.
