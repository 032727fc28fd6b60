#include "base/types/hadamard.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <string_view>

#include "base/support/integers.hpp"

namespace bitlathe {
namespace {

// In the order that QuaRot tries them.
constexpr std::array<std::int64_t, 12> quarot_sizes{172, 156, 140, 108, 60, 52, 36, 28, 40, 20, 12, 1};

int sylvester_sign(std::int64_t row, std::int64_t column) {
  return std::popcount(static_cast<std::uint64_t>(row & column)) % 2 == 0 ? 1 : -1;
}

// Legendre's symbol.
int character(std::int64_t number, std::int64_t prime) {
  for (std::int64_t root = 0; root < prime; ++root) {
    if ((root * root - number) % prime == 0) return root == 0 ? 0 : 1;
  }
  return -1;
}

int first_paley_sign(std::int64_t row, std::int64_t column, std::int64_t size) {
  if (column == 0 || row == column) return 1;
  return row == 0 ? -1 : -character(column - row, size - 1);
}

int second_paley_sign(std::int64_t row, std::int64_t column, std::int64_t size) {
  const std::int64_t half = size / 2;
  if (row % half == column % half) return row == column && row < half ? 1 : -1;
  const int conference = row % half == 0 || column % half == 0 ? 1 : character(column % half - row % half, half - 1);
  return sylvester_sign(row / half, column / half) * conference;
}

// Four circulant matrices, given by their first rows, multiply as the quaternions do.
int williamson_sign(std::int64_t row, std::int64_t column, std::int64_t size) {
  static const std::map<std::int64_t, std::array<std::string_view, 4>> first_rows{
      {52, {"+-+--++++--+-", "+---++++++---", "++-+--++--+-+", "+----+--+----"}},
      {156,
       {"+++--+-+-----+--++----++--+-----+-+--++", "++++---+--++----+-+--+-+----++--+---+++",
        "+++--++-+---+-+--+----+--+-+---+-++--++", "+---++-+-+-----+++-++-+++-----+-+-++---"}},
      {172,
       {"+---++--++++-+-+++-++--++-+++-+-++++--++---", "++-++++++----+-+--++-++-++--+-+----++++++-+",
        "+++-+-++--+-+-++++-+----+-++++-+-+--++-+-++", "++---++++-+--+--++--------++--+--+-++++---+"}}};
  constexpr std::array<std::string_view, 4> block_signs{"++++", "-+-+", "-++-", "--++"};
  const std::int64_t side = size / 4;
  const char entry = first_rows.at(size).at(row / side ^ column / side)[(column % side - row % side + side) % side];
  return entry == block_signs.at(row / side)[column / side] ? 1 : -1;
}

int quarot_sign(std::int64_t row, std::int64_t column, std::int64_t size) {
  if (size == 40) return sylvester_sign(row / 20, column / 20) * first_paley_sign(row % 20, column % 20, 20);
  if (size == 28 || size == 36) return second_paley_sign(row, column, size);
  return size == 52 || size > 140 ? williamson_sign(row, column, size) : first_paley_sign(row, column, size);
}

// The fast Walsh-Hadamard transform of each run.
void butterflies(std::span<float> values, std::size_t run) {
  for (std::size_t distance = 1; distance < run; distance *= 2) {
    for (std::size_t first = 0; first < values.size(); first += 2 * distance) {
      for (std::size_t i = first; i < first + distance; ++i)
        std::tie(values[i], values[i + distance]) =
            std::pair(values[i] + values[i + distance], values[i] - values[i + distance]);
    }
  }
}

}  // namespace

Rotation::Rotation(std::int64_t run, std::int64_t runs, const auto& sign_at) : run_(run), runs_(runs) {
  const auto scale = static_cast<float>(1 / std::sqrt(size()));
  for (std::int64_t i = 0; i < runs; ++i) {
    for (std::int64_t j = 0; j < runs; ++j) {
      for (std::int64_t a = 0; a < run; ++a) factor_.push_back(sign_at(i, a, j) > 0 ? scale : -scale);
    }
  }
}

std::optional<Rotation> Rotation::sylvester(std::int64_t size) {
  if (!is_power_of_two(size)) return std::nullopt;
  return Rotation(size, 1, [](auto... /*place*/) { return 1; });
}

std::optional<Rotation> Rotation::of_quarot(std::int64_t size) {
  const std::int64_t runs = *std::ranges::find_if(quarot_sizes, [&](std::int64_t each) { return size % each == 0; });
  if (!is_power_of_two(size / runs)) return std::nullopt;
  std::vector<int> signs;
  for (std::int64_t i = 0; i < runs * runs; ++i) signs.push_back(quarot_sign(i / runs, i % runs, runs));
  return Rotation(size / runs, runs, [&](auto i, auto /*a*/, auto j) { return signs[i * runs + j]; });
}

std::optional<Rotation> Rotation::of_signs(std::span<const float> matrix, std::int64_t size) {
  const auto is_alike = [&](float entry) { return entry != 0 && std::abs(entry) == std::abs(matrix[0]); };
  if (!std::ranges::all_of(matrix, is_alike)) return std::nullopt;
  const auto has_runs_of = [&](std::int64_t run) {
    for (std::int64_t row = 0; row < size; ++row) {
      for (std::int64_t column = 0; column < size; ++column) {
        const auto sign = static_cast<float>(sylvester_sign(row & (run - 1), column));
        if (matrix[row * size + column] != matrix[row * size + (column & -run)] * sign) return false;
      }
    }
    return true;
  };
  std::int64_t run = size & -size;
  while (!has_runs_of(run)) run /= 2;
  return Rotation(run, size / run, [&](auto i, auto a, auto j) { return matrix[(i * run + a) * size + j * run]; });
}

void Rotation::apply(std::span<float> values, bool transposes) const {
  if (!transposes) butterflies(values, run_);
  std::vector<float> mixed(values.size());
  for (std::int64_t first = 0; first < std::ssize(values); first += size()) {
    for (std::int64_t i = 0; i < runs_; ++i) {
      for (std::int64_t j = 0; j < runs_; ++j) {
        const float* factors = &factor_[(i * runs_ + j) * run_];
        const float* from = &values[first + (transposes ? i : j) * run_];
        float* to = &mixed[first + (transposes ? j : i) * run_];
        for (std::int64_t a = 0; a < run_; ++a) to[a] += factors[a] * from[a];
      }
    }
  }
  if (transposes) butterflies(mixed, run_);
  std::ranges::copy(mixed, values.begin());
}

}  // namespace bitlathe
