#include "base/types/bit_stream.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace bitlathe {
namespace {

template <std::size_t bits>
void read_narrow(const std::byte* __restrict stream, std::span<Code> fields) {
  constexpr std::size_t run = 8 % bits == 0 ? 8 / bits : bits > 8 ? 4 : 8;  // fields that fill whole bytes
  using Word = std::conditional_t<8 % bits == 0, std::uint8_t, std::uint64_t>;
  const auto read = [&](std::size_t number, std::size_t count) {
    Word word = 0;
    std::memcpy(&word, stream + number * (run * bits / 8), (count * bits + 7) / 8);
    for (std::size_t i = 0; i < count; ++i) fields[number * run + i] = word >> i * bits & ((1U << bits) - 1);
  };
  for (std::size_t number = 0; number < fields.size() / run; ++number) read(number, run);
  read(fields.size() / run, fields.size() % run);
}

}  // namespace

void read_fields(const std::byte* stream, int bits, std::span<Code> fields) {
  constexpr std::array readers{read_narrow<1>, read_narrow<2>, read_narrow<3>, read_narrow<4>,
                               read_narrow<5>, read_narrow<6>, read_narrow<7>, read_narrow<8>};
  constexpr std::array wide_readers{read_narrow<10>, read_narrow<12>, read_narrow<14>};
  if (bits == 16) {
    std::memcpy(fields.data(), stream, fields.size_bytes());
  } else if (bits > 8) {
    wide_readers.at(bits / 2 - 5)(stream, fields);
  } else {
    readers.at(bits - 1)(stream, fields);
  }
}

void write_fields(std::byte* stream, int bits, std::span<const Code> fields) {
  const std::size_t run = bits > 8 ? 4 : 8;
  for (std::size_t first = 0; first < fields.size(); first += run) {
    const std::size_t count = std::min(run, fields.size() - first);
    std::uint64_t word = 0;
    for (std::size_t i = 0; i < count; ++i) word |= std::uint64_t{fields[first + i]} << i * bits;
    std::memcpy(stream + first * bits / 8, &word, (count * bits + 7) / 8);
  }
}

}  // namespace bitlathe
