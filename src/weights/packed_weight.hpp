#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/types/weight_source.hpp"
#include "bitlathe/weight.hpp"
#include "runtime/launch.hpp"
#include "weights/cpu_decoding.hpp"
#include "weights/magnitudes.hpp"
#include "weights/memo.hpp"
#include "weights/packing.hpp"
#include "weights/scheme_constants.hpp"

namespace bitlathe {

namespace tiers {
struct Block;
}

inline constexpr std::int64_t slab_codes = 1 << 20;  // about

// Visits runs of rows that lie within one expert and start at a tile, from several threads.
void for_each_slab(const Shape& shape, const std::function<void(std::int64_t first_row, std::int64_t rows)>& visit);

// A descriptor, and flat arrays that lie one after another in `memory`. Rows are counted across experts, and each
// expert's are padded to whole tiles.
struct PackedWeight {
  // With its experts apart, `memory` has only `values` and `columns`, and each expert is yet to get an address.
  PackedWeight(Shape given_shape, Scheme given_scheme, Device& given_device, bool experts_apart = false);
  // Only a description, with no device and no memory. Launches can be prepared for it, but not run.
  PackedWeight(Shape given_shape, Scheme given_scheme, const Device::Facts& given_facts);

  void place_at(void* address);  // points the arrays there
  void upload_descriptions();    // `values`, `columns` and `points`
  Magnitudes fill(const WeightSource& source, std::int64_t first_expert = 0);
  Magnitudes pack(const Slab& slab, std::int64_t first_row);
  [[nodiscard]] Slab unpack(std::int64_t first_row, std::int64_t rows) const;  // both from the start of a tile

  // `function(*this, arguments...)`, worked out once. A plain function sees nothing but its arguments, so no option can
  // be left out of the key.
  template <typename Function, typename... Arguments>
  auto cached(Function* function, const Arguments&... arguments) const {
    return memo_.get(function, std::tuple(arguments...), [&] { return function(*this, arguments...); });
  }

  // The kernel that such a function requests. One that does not depend on the weight takes only the arguments.
  template <typename Function, typename... Arguments>
  std::shared_ptr<const LazyKernel> kernel(Function* request, const Arguments&... arguments) const {
    return memo_.get(request, std::tuple(arguments...), [&] {
      if constexpr (std::is_invocable_v<Function, Arguments...>) {
        return std::make_shared<const LazyKernel>(request(arguments...));
      } else {
        return std::make_shared<const LazyKernel>(request(*this, arguments...));
      }
    });
  }

  [[nodiscard]] std::int64_t rows() const { return shape.end()[-2]; }
  [[nodiscard]] std::int64_t matrices() const { return shape.size() == 3 ? shape[0] : 1; }
  [[nodiscard]] std::int64_t tile_of(std::int64_t row) const;

  // The arrays of one matrix of a stack.
  struct Expert {
    ArrayView words;
    ArrayView scale_blocks;
    ArrayView global_scales;
    ArrayView int8_scales;
  };
  // The fields of kernels/quant/weight.py's `Packed`.
  [[nodiscard]] std::array<Argument, 6> fields(Expert arrays) const;
  [[nodiscard]] std::array<Argument, std::tuple_size_v<SchemeFields>> scheme_arguments() const;
  [[nodiscard]] Expert expert(std::int64_t number) const;
  [[nodiscard]] Expert all_experts() const {
    return {words, scale_blocks, global_scales, int8_scales};
  }  // unless they are apart
  [[nodiscard]] Expert expert_at(void* address) const;  // they lie one after another there,
  [[nodiscard]] std::int64_t expert_size() const;       // in so many bytes
  [[nodiscard]] bool has_experts_apart() const { return !expert_addresses.empty(); }

  Shape shape;
  Scheme scheme;
  Packing packing;
  Magnitudes magnitudes;
  std::optional<CpuDecoding> levels;  // for an int8 x on the CPU
  const Device::Facts& facts;
  Device* device = nullptr;
  std::int64_t size = 0;
  Buffer memory;
  std::vector<std::shared_ptr<tiers::Block>>
      blocks;  // if it moves between tiers: one in place of `memory`, or one for each expert
  std::vector<void*> expert_addresses;
  std::function<void(std::int64_t block)> refill;
  std::optional<ArrayView> slots;  // int32, in an ExpertCache: where each expert is in the next four, or -1
  ArrayView words;                 // uint32 [row tiles, words]
  ArrayView scale_blocks;          // uint8 [row tiles, bytes]
  ArrayView global_scales;         // float32 [16 * row tiles], or [0]
  ArrayView int8_scales;           // likewise: each row's step, if it `can_be_requantized`
  ArrayView values;                // float32: of each code, for the formats that may be looked up
  ArrayView columns;               // int32: Packing::source_columns; empty unless they are reordered
  ArrayView points;                // uint32: of Packing::grid. They are not in `memory`, as all weights share them.

 private:
  void pack_codes(const Slab& slab, const ArrayView& tiles) const;
  void unpack_codes(const ArrayView& tiles, Slab& slab) const;

  mutable Memo memo_;
};

std::shared_ptr<PackedWeight> packed_from(Device& device, const WeightSource& source);
Weight packed_on(Device& device, const WeightSource& source);
WeightSource source_of(const Weight& weight);

// A description of a weight of that shape, with the source's scheme and magnitudes.
Weight described_for(const Device::Facts& facts, const WeightSource& source, const Shape& shape);

// The kernels that put it on its device, and take it off.
Kernels packing_kernels(const PackedWeight& weight);

}  // namespace bitlathe
