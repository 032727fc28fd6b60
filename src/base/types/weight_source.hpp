#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "base/types/scheme.hpp"

namespace bitlathe {

// A weight that no device holds yet, such as a file's, or a part of another.
struct WeightSource {
  Shape shape;
  Scheme scheme;

  // Rows are counted across experts, and those asked for lie within one. It is called from several threads.
  std::function<Slab(std::int64_t first_row, std::int64_t rows)> slab;

  [[nodiscard]] std::int64_t rows() const { return shape.end()[-2]; }
};

WeightSource experts_of(WeightSource whole, std::int64_t first, std::int64_t count);

// Of a matrix, or of each expert.
WeightSource rows_of(WeightSource whole, std::int64_t first, std::int64_t count);
WeightSource columns_of(const WeightSource& whole, std::int64_t first, std::int64_t count);

// The same values, with the tables of a scheme that can hold them.
WeightSource in_scheme(WeightSource source, const Scheme& scheme);

// Part `rank` of `world` equal parts along an axis, which may be counted from the end.
WeightSource shard_of(WeightSource whole, std::int64_t axis, std::int64_t rank, std::int64_t world);

// The parts' rows, one after another. Each keeps its values.
WeightSource joined(std::vector<WeightSource> parts);

// The same with a row of each part in turn.
WeightSource interleaved(std::vector<WeightSource> parts);

// Matrices of one shape, as [E, N, K].
WeightSource stacked(std::vector<WeightSource> experts);

// Row i of the result is row_of(i) of a matrix.
WeightSource with_rows_moved(WeightSource matrix, std::function<std::int64_t(std::int64_t)> row_of);

// Column i of the result is columns[i].
WeightSource with_columns_moved(const WeightSource& source, const Shape& columns);

// Copies rows between slabs that differ at most in which tables they have, and in their types.
void copy_rows(const Scheme& from_scheme, const Slab& from, std::int64_t from_row, const Scheme& to_scheme, Slab& to,
               std::int64_t to_row, std::int64_t rows);

}  // namespace bitlathe
