#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "bitlathe/array.hpp"

namespace bitlathe {

// What turns codes into values: value = (decode(code) - zero) * scale * global_scale + offset.
struct CodeOptions {
  std::optional<ArrayView> scales = {};  // each of these three: [ceil(N / block_rows), ceil(K / group_size)]
  std::optional<ArrayView> zeros = {};
  std::optional<ArrayView> offsets = {};
  std::optional<std::int64_t> group_size = {};  // none: the format's own, or else one group a row
  std::int64_t block_rows = 1;                  // how many rows share a scale
  std::optional<ArrayView> global_scale = {};   // one number, or one for each row
  std::optional<ArrayView> g_idx = {};          // [K]: the group of each column
  Stream stream = nullptr;                      // where GPU arrays among the inputs were produced
};

// Where a weight is kept between its uses, from the fastest. Only one that was loaded within limits leaves the first.
enum class Tier : std::uint8_t { device, pinned, compressed, disk, source };

inline const char* name_of(Tier tier) {
  return std::array{"device", "pinned", "compressed", "disk", "source"}.at(static_cast<int>(tier));
}

struct TierCounter {
  std::int64_t weights = 0;  // whose fastest tier it is
  std::int64_t bytes = 0;    // that it holds
  std::int64_t reads = 0;    // of whole weights
  std::int64_t bytes_read = 0;
};
using TierCounters = std::array<TierCounter, 5>;

struct PackedWeight;

// A low-bit matrix [N, K], or a stack of them [E, N, K], packed for one device. It never changes, and copies are cheap.
class Weight {
 public:
  // `codes` holds one bit pattern an element. The weight lives on the device that `codes` is on.
  static Weight from_codes(const ArrayView& codes, std::string_view format, const CodeOptions& options = {});

  explicit Weight(std::shared_ptr<const PackedWeight> packed) : packed_(std::move(packed)) {}

  [[nodiscard]] const Shape& shape() const;
  [[nodiscard]] const std::string& dtype() const;  // the format's name
  [[nodiscard]] const std::string& device() const;
  [[nodiscard]] std::int64_t nbytes() const;

  // The values as float32: in GPU memory for a CUDA weight, else in host memory.
  [[nodiscard]] Array dequantize() const;

  // The same weight on "cpu", "cuda", "cuda:N", "hip", "opencl" or "sim:sm_90". Nothing is lost.
  [[nodiscard]] Weight to(std::string_view device) const;

  // Part `rank` of `world` equal parts along an axis. Its values are exactly those of that slice.
  [[nodiscard]] Weight shard(std::int64_t axis, std::int64_t rank, std::int64_t world) const;

  [[nodiscard]] Tier tier() const;
  [[nodiscard]] TierCounters tier_counters() const;  // of all that share its limits, if it moves

  // A pinned weight stays in its device's memory. Of the rest, the higher priority stays, and then the more used.
  void pin(bool is_pinned = true) const;
  void set_priority(int priority) const;

  [[nodiscard]] const PackedWeight& packed() const { return *packed_; }

 private:
  std::shared_ptr<const PackedWeight> packed_;
};

// The format's own group size if it has one, and else 128.
inline constexpr std::int64_t usual_group_size = std::numeric_limits<std::int64_t>::min();

// Rounds the floats `a` to `format`, with a scale for each `group_size` columns (none: for each row). To `search` for
// the scales with the least squared error takes 10 to 15 times as long.
Weight quantize(const ArrayView& a, std::string_view format, std::optional<std::int64_t> group_size = usual_group_size,
                Stream stream = nullptr, bool search = false);

// The weights' rows, one after another, or with `interleave` a row of each in turn. They must have one device, format,
// K and group size.
Weight concat(std::span<const Weight> weights, bool interleave = false);

// The name of the format whose code i means values[i].
std::string codebook(std::span<const float> values);

}  // namespace bitlathe
