// Lets an SM120 block-scaled mainloop use tiles that are shallower than a block of scale factors.

#pragma once

#include "cute/tensor.hpp"
#include "cutlass/cutlass.h"

namespace cutlass::gemm::collective::detail {

// Scales are stored in blocks of 128 rows by 4 scales, with each row's 4 side by side. A tile that
// needs only 2 of them (MXFP4 or MXFP8 at K=64) cannot fetch just those: that would be a TMA box 2
// bytes wide, and the least is 16. So both tiles of a pair fetch the whole block, and each reads
// its own half. For deeper tiles all of this is the identity.
template <class TileShape, int ScaleVectorSize>
class Sm120ScaleBlocks {
  static constexpr int kTileDepth = cute::size<2>(TileShape{});
  static constexpr int kBlockDepth = 4 * ScaleVectorSize;

  int tile_in_block_ = 0;

public:
  static constexpr int kTilesPerBlock = kTileDepth < kBlockDepth ? kBlockDepth / kTileDepth : 1;

  // What one stage holds the scales of.
  using Tile = cute::conditional_t<
      kTilesPerBlock == 1, TileShape,
      decltype(cute::replace<2>(TileShape{}, cute::Int<kBlockDepth>{}))>;

  // The producer's index along K, for a tile's.
  template <class Index>
  CUTLASS_DEVICE static decltype(auto) block_of(Index const& tile) {
    if constexpr (kTilesPerBlock == 1) {
      return tile;
    } else {
      return tile / kTilesPerBlock;
    }
  }

  // The scales (MN, K, stage) in shared memory, cut down to those of a block's first tile.
  template <class Scales>
  CUTLASS_DEVICE static auto first_tile(Scales scales) {
    if constexpr (kTilesPerBlock == 1) {
      return scales;
    } else {
      return scales.compose(cute::_, cute::Layout<cute::Int<kTileDepth>>{}, cute::_);
    }
  }

  // The consumer's step to the next tile: moves its views of the new stage to that tile's half.
  template <class ScalesA, class ScalesB>
  CUTLASS_DEVICE void select_next_tile(ScalesA& a, ScalesB& b) {
    if constexpr (kTilesPerBlock > 1) {
      tile_in_block_ = (tile_in_block_ + 1) % kTilesPerBlock;
      int offset = tile_in_block_ * (kTileDepth / ScaleVectorSize);
      a.data() = a.data() + offset;
      b.data() = b.data() + offset;
    }
  }
};

template <class Mainloop, class = void>
inline constexpr bool sm120_tiles_share_scale_blocks = false;

template <class Mainloop>
inline constexpr bool
    sm120_tiles_share_scale_blocks<Mainloop, cute::void_t<typename Mainloop::ScaleBlocks>> =
        Mainloop::ScaleBlocks::kTilesPerBlock > 1;

}  // namespace cutlass::gemm::collective::detail
