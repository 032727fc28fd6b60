#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "base/types/format.hpp"
#include "base/types/point_grid.hpp"
#include "bitlathe/array.hpp"

namespace bitlathe {

inline constexpr std::int64_t min_group_size = 16;
inline constexpr std::int64_t max_weight_extent = std::int64_t{1} << 26;  // of E, N and K, each

// The tables that hold one number for each row and group.
enum Table : std::uint8_t { scale_table, zero_table, offset_table };
inline constexpr std::array all_tables{scale_table, zero_table, offset_table};

// The lower of two levels of scales, as GGUF's K-quants have. A group is then a super-block of 256 columns, or fewer
// for the last. Each `size` of them have a whole number that multiplies its scale, and if there are offsets another for
// its offset.
struct SubScales {
  static constexpr std::int64_t super_block = 256;

  int size = 0;  // 16 or 32; 0 with one level
  int bits = 0;  // of each number, up to 8
  int bias = 0;  // taken off the scale's

  explicit operator bool() const { return size > 0; }
  bool operator==(const SubScales&) const = default;
};

// How one row of codes becomes values: (decode(code) - zero) * scale * global_scale + offset, in float32, in that
// order.
struct Scheme {
  Format format;
  std::int64_t columns = 0;     // K
  std::int64_t group_size = 0;  // at most K; the last group may be short
  std::int64_t groups = 0;
  std::int64_t block_rows = 1;  // this many rows in a run have equal tables, so a file needs to keep only one of them

  // The type of each table, if it exists. Zeros of an integer type are values of the format, so kernels can subtract
  // them exactly.
  std::array<std::optional<DType>, 3> tables = {};
  bool has_global_scale = false;         // a float32 for each row
  std::vector<std::int32_t> g_idx = {};  // the group of each column, unless that is column / group_size
  SubScales sub_scales = {};             // only with float16 tables, and with no zeros, global scale or g_idx
  const PointGrid* grid = nullptr;       // whose points the codes are; only with two levels

  [[nodiscard]] std::int64_t group_of(std::int64_t column) const {
    return g_idx.empty() ? column / group_size : g_idx[column];
  }
  [[nodiscard]] int entry_size(Table table) const;  // bytes; 0 if there is no such table
  [[nodiscard]] std::int64_t sub_blocks() const { return sub_scales ? columns / sub_scales.size : 0; }  // in a row
  [[nodiscard]] int sub_code_bits() const { return sub_scales.bits * (tables[offset_table] ? 2 : 1); }
  [[nodiscard]] std::int64_t finest_group() const { return sub_scales ? sub_scales.size : group_size; }
  void set_g_idx(std::vector<std::int32_t> of_columns);
};

// It must be [N, K] or [E, N, K].
void check_weight_shape(const Shape& shape);

// A scheme with no tables yet. Checks the shape and the group size. A file's is cut to K, so it may be that short.
Scheme make_scheme(const Format& format, const Shape& shape, std::optional<std::int64_t> group_size);
Scheme make_stored_scheme(const Format& format, const Shape& shape, std::int64_t group_size);

// A run of a weight's rows in plain order, on the host. Weights are made, moved and decoded a slab at a time, so no
// second copy of a whole weight is ever held.
struct Slab {
  Slab(const Scheme& scheme, std::int64_t row_count);

  std::int64_t rows;
  std::vector<Code> codes;                       // [rows, columns]
  std::array<std::vector<std::byte>, 3> tables;  // each [rows, groups]
  std::vector<float> global_scales;              // [rows]
  std::vector<Code> sub_codes;  // [rows, sub-blocks]: the scale's number, and above its bits the offset's
};

// One row's tables as float32, for each of its finest groups. An absent one changes no value.
struct RowTables {
  RowTables(const Scheme& scheme, const Slab& slab, std::int64_t row);

  std::vector<float> scales;
  std::vector<float> zeros;
  std::vector<float> offsets;
  float global_scale;
};

// The reference decoder: the values of one of the slab's rows.
void decode_row(const Scheme& scheme, const Slab& slab, std::int64_t row, std::span<float> values);

}  // namespace bitlathe
