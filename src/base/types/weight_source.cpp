#include "base/types/weight_source.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe {
namespace {

// A product of two levels of scales needs a float32 to be exact.
WeightSource in_one_level(const WeightSource& source) {
  if (!source.scheme.sub_scales) return source;
  Scheme scheme = make_scheme(source.scheme.format, source.shape, source.scheme.sub_scales.size);
  for (const Table table : {scale_table, offset_table}) {
    if (source.scheme.tables[table]) scheme.tables[table] = DType::float32;
  }
  return {source.shape, scheme, [source, scheme](std::int64_t first_row, std::int64_t rows) {
            Slab given = source.slab(first_row, rows);
            Slab slab(scheme, rows);
            slab.codes = std::move(given.codes);
            const std::int64_t size = 4 * scheme.groups;
            for (std::int64_t row = 0; row < rows; ++row) {
              const RowTables tables(source.scheme, given, row);
              std::memcpy(&slab.tables[scale_table][row * size], tables.scales.data(), size);
              if (scheme.tables[offset_table])
                std::memcpy(&slab.tables[offset_table][row * size], tables.offsets.data(), size);
            }
            return slab;
          }};
}

// They keep two levels only if all have the same.
void match_levels(std::vector<WeightSource>& parts) {
  const auto is_like_first = [&](const WeightSource& part) {
    return part.scheme.sub_scales == parts[0].scheme.sub_scales && part.scheme.tables == parts[0].scheme.tables;
  };
  if (!std::ranges::all_of(parts, is_like_first)) std::ranges::transform(parts, parts.begin(), in_one_level);
}

// The result keeps the groups that it has columns of. Where it splits one, `g_idx` says so. With two levels of scales,
// the columns must be a run of whole super-blocks.
WeightSource picked_columns(const WeightSource& whole, const Shape& columns) {
  const std::int64_t count = std::ssize(columns);
  std::vector<std::int64_t> kept;
  std::vector<std::int32_t> numbers(whole.scheme.groups, -1);  // of each group, among those
  for (const std::int64_t column : columns) {
    if (std::exchange(numbers[whole.scheme.group_of(column)], 0) < 0) kept.push_back(whole.scheme.group_of(column));
  }
  if (!whole.scheme.g_idx.empty()) std::ranges::sort(kept);
  for (std::int32_t number = 0; const std::int64_t group : kept) numbers[group] = number++;

  Scheme scheme = whole.scheme;
  scheme.columns = count;
  scheme.group_size = std::min(scheme.group_size, count);
  scheme.groups = std::ssize(kept);
  std::vector<std::int32_t> groups(count);
  for (std::int64_t i = 0; i < count; ++i) groups[i] = numbers[whole.scheme.group_of(columns[i])];
  scheme.set_g_idx(std::move(groups));
  Shape shape = whole.shape;
  shape.back() = count;
  return {shape, scheme, [whole, scheme, kept, columns](std::int64_t first_row, std::int64_t rows) {
            const Slab wide = whole.slab(first_row, rows);
            Slab slab(scheme, rows);
            slab.global_scales = wide.global_scales;
            for (std::int64_t row = 0; row < rows; ++row) {
              const Code* codes = &wide.codes[row * whole.scheme.columns];
              std::ranges::transform(columns, &slab.codes[row * scheme.columns],
                                     [&](std::int64_t column) { return codes[column]; });
              std::copy_n(wide.sub_codes.begin() + row * whole.scheme.sub_blocks() +
                              columns[0] * scheme.sub_blocks() / scheme.columns,
                          scheme.sub_blocks(), slab.sub_codes.begin() + row * scheme.sub_blocks());
              for (const Table table : all_tables) {
                const std::int64_t size = scheme.entry_size(table);
                for (std::int64_t group = 0; group < scheme.groups && size > 0; ++group) {
                  std::memcpy(&slab.tables[table][(row * scheme.groups + group) * size],
                              &wide.tables[table][(row * whole.scheme.groups + kept[group]) * size], size);
                }
              }
            }
            return slab;
          }};
}

void check_alike(const WeightSource& first, const WeightSource& other, std::size_t number) {
  const Scheme& a = first.scheme;
  const Scheme& b = other.scheme;
  Shape wanted = first.shape;
  wanted.end()[-2] = other.rows();
  if (other.shape != wanted) {
    throw value_error("weight {} has shape {} and weight 0 has {}, but only N may differ", number,
                      bracketed(other.shape), bracketed(first.shape));
  }
  if (a.format.name != b.format.name)
    throw value_error("weight {} is {} but weight 0 is {}", number, b.format.name, a.format.name);
  if (a.finest_group() != b.finest_group())
    throw value_error("weight {} has groups of {} but weight 0 has groups of {}", number, b.finest_group(),
                      a.finest_group());
  if (a.g_idx != b.g_idx || a.groups != b.groups)
    throw value_error("weight {} puts its columns in other groups than weight 0 does (g_idx)", number);
}

// One that can hold the tables of each part.
Scheme common_scheme(std::vector<WeightSource>& parts) {
  if (parts.empty()) throw value_error("there are no weights to join");
  match_levels(parts);
  Scheme scheme = parts[0].scheme;
  for (std::size_t i = 1; i < parts.size(); ++i) {
    check_alike(parts[0], parts[i], i);
    const Scheme& other = parts[i].scheme;
    for (const Table table : all_tables) {
      std::optional<DType>& common = scheme.tables[table];
      const std::optional<DType> dtype = other.tables[table];
      const bool one_lacks_zeros = table == zero_table && (!common || !dtype);
      if (common != dtype) common = !one_lacks_zeros ? DType::float32 : dtype ? dtype : common;
    }
    if (other.grid != scheme.grid) scheme.grid = nullptr;
    scheme.has_global_scale |= other.has_global_scale;
    scheme.block_rows = std::gcd(scheme.block_rows, other.block_rows);
  }
  return scheme;
}

}  // namespace

void copy_rows(const Scheme& from_scheme, const Slab& from, std::int64_t from_row, const Scheme& to_scheme, Slab& to,
               std::int64_t to_row, std::int64_t rows) {
  const std::int64_t columns = to_scheme.columns;
  const std::int64_t groups = to_scheme.groups;
  std::copy_n(&from.codes[from_row * columns], rows * columns, &to.codes[to_row * columns]);
  const std::int64_t sub_blocks = to_scheme.sub_blocks();
  std::copy_n(from.sub_codes.begin() + from_row * sub_blocks, rows * sub_blocks,
              to.sub_codes.begin() + to_row * sub_blocks);
  for (const Table table : all_tables) {
    const std::optional<DType> dtype = to_scheme.tables[table];
    const std::optional<DType> given = from_scheme.tables[table];
    if (!dtype) continue;
    const std::byte* source = from.tables[table].data() + from_row * groups * from_scheme.entry_size(table);
    std::byte* target = &to.tables[table][to_row * groups * size_of(*dtype)];
    if (dtype == given) std::memcpy(target, source, rows * groups * size_of(*dtype));
    const double if_absent = table == scale_table ? 1 : 0;
    for (std::int64_t i = 0; i < rows * groups && dtype != given; ++i) {
      store_number(target + i * size_of(*dtype), *dtype,
                   given ? load_number(source + i * size_of(*given), *given) : if_absent);
    }
  }
  for (std::int64_t row = 0; row < rows && to_scheme.has_global_scale; ++row)
    to.global_scales[to_row + row] = from_scheme.has_global_scale ? from.global_scales[from_row + row] : 1;
}

WeightSource experts_of(WeightSource whole, std::int64_t first, std::int64_t count) {
  whole.shape[0] = count;
  whole.slab = [slab = whole.slab, skipped = first * whole.rows()](std::int64_t first_row, std::int64_t rows) {
    return slab(skipped + first_row, rows);
  };
  return whole;
}

WeightSource rows_of(WeightSource whole, std::int64_t first, std::int64_t count) {
  whole.slab = [slab = whole.slab, all_rows = whole.rows(), first, count](std::int64_t first_row, std::int64_t rows) {
    return slab(first_row / count * all_rows + first + first_row % count, rows);
  };
  whole.shape.end()[-2] = count;
  whole.scheme.block_rows = std::min(std::gcd(whole.scheme.block_rows, first), count);
  return whole;
}

WeightSource columns_of(const WeightSource& whole, std::int64_t first, std::int64_t count) {
  Shape columns(count);
  std::iota(columns.begin(), columns.end(), first);
  const bool keeps_levels = (first | count) % SubScales::super_block == 0 || count == whole.scheme.columns;
  return picked_columns(keeps_levels ? whole : in_one_level(whole), columns);
}

WeightSource with_columns_moved(const WeightSource& source, const Shape& columns) {
  return picked_columns(in_one_level(source), columns);
}

WeightSource in_scheme(WeightSource source, const Scheme& scheme) {
  if (!scheme.sub_scales) source = in_one_level(source);
  if (source.scheme.tables == scheme.tables && source.scheme.has_global_scale == scheme.has_global_scale) return source;
  return {source.shape, scheme, [source, scheme](std::int64_t first_row, std::int64_t rows) {
            Slab slab(scheme, rows);
            copy_rows(source.scheme, source.slab(first_row, rows), 0, scheme, slab, 0, rows);
            return slab;
          }};
}

WeightSource shard_of(WeightSource whole, std::int64_t axis, std::int64_t rank, std::int64_t world) {
  const std::int64_t axes = std::ssize(whole.shape);
  if (axis < -axes || axis >= axes)
    throw value_error("axis is {}, but the weight has shape {}", axis, bracketed(whole.shape));
  if (world < 1 || rank < 0 || rank >= world)
    throw value_error("rank is {} and world is {}, but they must have 0 <= rank < world", rank, world);
  const std::int64_t from_end = axis < 0 ? axis : axis - axes;
  const std::int64_t extent = whole.shape.end()[from_end];
  if (extent % world != 0)
    throw value_error("axis {} of {} cannot be cut into {} equal parts", axis, bracketed(whole.shape), world);
  const std::int64_t count = extent / world;
  if (from_end == -1) return columns_of(whole, rank * count, count);
  return (from_end == -2 ? rows_of : experts_of)(std::move(whole), rank * count, count);
}

WeightSource joined(std::vector<WeightSource> parts) {
  Scheme scheme = common_scheme(parts);
  std::int64_t all_rows = 0;
  for (const WeightSource& part : parts) {
    scheme.block_rows = std::gcd(scheme.block_rows, all_rows);
    all_rows += part.rows();
  }
  Shape shape = parts[0].shape;
  shape.end()[-2] = all_rows;
  check_weight_shape(shape);
  return {shape, scheme, [parts = std::move(parts), scheme, all_rows](std::int64_t first_row, std::int64_t rows) {
            Slab slab(scheme, rows);
            std::int64_t start = -(first_row % all_rows);  // of a part, counted from the slab's
            for (const WeightSource& part : parts) {
              const std::int64_t begin = std::max<std::int64_t>(start, 0);
              const std::int64_t count = std::min(start + part.rows(), rows) - begin;
              if (count > 0) {
                const Slab piece = part.slab(first_row / all_rows * part.rows() + begin - start, count);
                copy_rows(part.scheme, piece, 0, scheme, slab, begin, count);
              }
              start += part.rows();
            }
            return slab;
          }};
}

WeightSource interleaved(std::vector<WeightSource> parts) {
  match_levels(parts);
  WeightSource whole = joined(parts);
  for (const WeightSource& part : parts) {
    if (part.shape != parts[0].shape)
      throw value_error("only weights of one shape can be interleaved, not {} and {}", bracketed(parts[0].shape),
                        bracketed(part.shape));
  }
  whole.scheme.block_rows = 1;
  whole.slab = [parts = std::move(parts), scheme = whole.scheme](std::int64_t first_row, std::int64_t rows) {
    Slab slab(scheme, rows);
    const std::int64_t count = std::ssize(parts);
    for (std::int64_t start = 0; start < std::min(count, rows); ++start) {
      const WeightSource& part = parts[(first_row + start) % count];
      const Slab of_part = part.slab((first_row + start) / count, ceil_div(rows - start, count));
      for (std::int64_t row = 0; row < of_part.rows; ++row)
        copy_rows(part.scheme, of_part, row, scheme, slab, start + row * count, 1);
    }
    return slab;
  };
  return whole;
}

WeightSource stacked(std::vector<WeightSource> experts) {
  const Scheme scheme = common_scheme(experts);
  for (const WeightSource& expert : experts) {
    if (expert.shape.size() != 2 || expert.shape != experts[0].shape) {
      throw value_error("experts must be matrices of one shape, not {} and {}", bracketed(experts[0].shape),
                        bracketed(expert.shape));
    }
  }
  const Shape shape{std::ssize(experts), experts[0].rows(), scheme.columns};
  for (WeightSource& expert : experts) expert = in_scheme(std::move(expert), scheme);
  return {shape, scheme, [experts = std::move(experts)](std::int64_t first_row, std::int64_t rows) {
            return experts[first_row / experts[0].rows()].slab(first_row % experts[0].rows(), rows);
          }};
}

WeightSource with_rows_moved(WeightSource matrix, std::function<std::int64_t(std::int64_t)> row_of) {
  matrix.scheme.block_rows = 1;
  return {matrix.shape, matrix.scheme, [matrix, row_of = std::move(row_of)](std::int64_t first_row, std::int64_t rows) {
            Slab slab(matrix.scheme, rows);
            for (std::int64_t row = 0; row < rows; ++row)
              copy_rows(matrix.scheme, matrix.slab(row_of(first_row + row), 1), 0, matrix.scheme, slab, row, 1);
            return slab;
          }};
}

}  // namespace bitlathe
