#include "base/types/point_grid.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "base/support/error.hpp"
#include "base/types/grid_points.hpp"

namespace bitlathe {
namespace {

constexpr int hash_bits = 14;

constexpr int shift_of(int place) { return place % 4 * 8 + place / 4 * 4; }

std::size_t hash_of(Nibbles point) { return point * 0x9E3779B1U >> (32 - hash_bits); }

std::vector<Nibbles> points_of(std::string_view digits, int length) {
  std::vector<Nibbles> points(digits.size() / 4);
  const int bits = 16 / length;
  for (std::size_t i = 0; i < points.size(); ++i) {
    const auto coordinates = static_cast<Nibbles>(std::stoi(std::string(digits.substr(4 * i, 4)), nullptr, 16));
    for (int place = 0; place < length; ++place)
      points[i] |= (coordinates >> bits * place & ((1U << bits) - 1)) << shift_of(place);
  }
  return points;
}

// A weight is -1, 0 or 1, plus an eighth. The second half of the grid has minus an eighth.
std::vector<Nibbles> iq1_points() {
  std::vector<Nibbles> points = points_of(iq1_grid, 8);
  for (std::size_t i = 0, half = points.size(); i < half; ++i) points.push_back(points[i] + 0x33333333);
  return points;
}

}  // namespace

Nibbles nibbles_of(std::span<const Code, 8> codes) {
  Nibbles nibbles = 0;
  for (int place = 0; place < 8; ++place) nibbles |= Nibbles{codes[place]} << shift_of(place);
  return nibbles;
}

void put_nibbles(Nibbles nibbles, Code* codes) {
  for (int place = 0; place < 8; ++place) codes[place] = nibbles >> shift_of(place) & 15;
}

PointGrid::PointGrid(std::string_view given_name, std::string_view given_format, int given_length, int given_sign_bit,
                     std::vector<Nibbles> given_points)
    : name(given_name),
      format(given_format),
      length(given_length),
      sign_bit(given_sign_bit),
      points(std::move(given_points)),
      indices_(1 << hash_bits, -1) {
  for (std::size_t i = 0; i < points.size(); ++i) {
    std::size_t slot = hash_of(points[i]);
    while (indices_[slot] >= 0) slot = (slot + 1) % indices_.size();
    indices_[slot] = static_cast<std::int16_t>(i);
  }
}

int PointGrid::index_of(Nibbles point) const {
  for (std::size_t slot = hash_of(point); indices_[slot] >= 0; slot = (slot + 1) % (1U << hash_bits)) {
    if (points[indices_[slot]] == point) return indices_[slot];
  }
  return -1;
}

void PointGrid::check(std::span<const Code> codes, std::int64_t first_row, std::int64_t columns) const {
  for (std::int64_t first = 0; first < std::ssize(codes); first += 8) {
    const Nibbles run = nibbles_of(codes.subspan(first).first<8>());
    const Nibbles magnitudes = run ^ signs_of(run);
    const bool are_points = length == 8
                                ? index_of(magnitudes) >= 0
                                : index_of(magnitudes & 0x0F0F0F0F) >= 0 && index_of(magnitudes >> 4 & 0x0F0F0F0F) >= 0;
    if (!are_points || (has_even_signs() && std::popcount(signs_of(run)) % 2 != 0)) {
      throw value_error("the eight codes from codes[{}, {}] on do not lie on the grid '{}', so the file is damaged",
                        first_row + first / columns, first % columns, name);
    }
  }
}

int PointGrid::index_bits() const { return static_cast<int>(std::bit_width(points.size() - 1)); }

const PointGrid* grid_named(std::string_view name) {
  constexpr std::string_view iq2_values = "codebook:1,3.125,5.375,0,-1,-3.125,-5.375";
  static const std::array<PointGrid, 6> grids{
      {{"iq1", "codebook:-0.875,0.125,1.125,-1.125,-0.125,0.875", 8, -1, iq1_points()},
       {"iq2_xxs", iq2_values, 8, 2, points_of(iq2_xxs_grid, 8)},
       {"iq2_xs", iq2_values, 8, 2, points_of(iq2_xs_grid, 8)},
       {"iq2_s", iq2_values, 8, 2, points_of(iq2_s_grid, 8)},
       {"iq3_xxs", "codebook:1,3,5,7,9,11,13,15.5,-1,-3,-5,-7,-9,-11,-13,-15.5", 4, 3, points_of(iq3_xxs_grid, 4)},
       {"iq3_s", "codebook:1,3,5,7,9,11,13,15,-1,-3,-5,-7,-9,-11,-13,-15", 4, 3, points_of(iq3_s_grid, 4)}}};
  const auto* const found = std::ranges::find(grids, name, &PointGrid::name);
  return found != grids.end() ? found : nullptr;
}

}  // namespace bitlathe
