// A layout maps named indices to other named indices: (element, lane) to a tile's (row, column), or those to an
// address.
//
// The first operand of mma.m16n8k16 is a 16 x 16 tile spread over 32 lanes of 8 elements. Each bit of an index moves
// the position by a fixed step, its basis:
//
//   element bit   0       1       2              lane bit   0       1       2       3       4
//   (row, col)  (0, 1)  (8, 0)  (0, 8)                    (0, 2)  (0, 4)  (1, 0)  (2, 0)  (4, 0)
//
// Element 3 of lane 5 is at (0, 1) ^ (8, 0) ^ (0, 2) ^ (1, 0) = (9, 3). Steps combine by XOR, so this part of a layout,
// its atom, is a matrix over F2: it covers swizzles too, and composing and inverting are linear algebra.
//
// Sizes that are no power of two come from repeating the atom. An index is then `low bits + atom size * high`, and each
// repeat carries one mixed-radix digit of an input's high part to an output's.
//
// What it cannot express: padding (a row stride of 72), and a swizzle that depends on a repeat.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace bitlathe {

class Layout {
 public:
  using Index = std::vector<std::int64_t>;  // one number for each input, or for each output

  struct Axis {
    std::string name;
    int bits = 0;            // the atom's extent is 2^bits
    std::int64_t atoms = 1;  // how many atoms lie along the axis
    [[nodiscard]] std::int64_t size() const { return atoms << bits; }
    bool operator==(const Axis&) const = default;
  };

  // One digit of a high part: `high / place % count`.
  struct Digit {
    int axis = 0;
    std::int64_t place = 1;
    bool operator==(const Digit&) const = default;
  };

  struct Repeat {
    std::int64_t count = 1;
    Digit from;
    Digit to;
    bool operator==(const Repeat&) const = default;
  };

  struct Input {
    std::string name;
    std::vector<Index> bases;  // one for each bit, lowest first
  };

  struct Output {
    std::string name;
    std::int64_t size = 1;  // a power of two
  };

  static constexpr int max_bits = 30;  // on each side, repeats included

  Layout(const std::vector<Input>& inputs, const std::vector<Output>& outputs);

  [[nodiscard]] const std::vector<Axis>& inputs() const { return inputs_; }
  [[nodiscard]] const std::vector<Axis>& outputs() const { return outputs_; }
  [[nodiscard]] const std::vector<Repeat>& repeats() const { return repeats_; }
  [[nodiscard]] const Index& basis(int input, int bit) const { return bases_[input][bit]; }
  [[nodiscard]] int input_named(std::string_view name) const;

  [[nodiscard]] Index apply(std::span<const std::int64_t> index) const;

  // `count` copies side by side along the output, told apart by a new top digit of the input. Either axis may be new.
  [[nodiscard]] Layout repeat(std::string_view input, std::string_view output, std::int64_t count) const;

  // This layout applied to the outputs of `inner`, which are matched to its inputs by name.
  [[nodiscard]] Layout compose(const Layout& inner) const;

  // Throws unless the layout is one-to-one and onto.
  [[nodiscard]] Layout inverse() const;

  [[nodiscard]] std::string to_string() const;
  bool operator==(const Layout&) const = default;

 private:
  Layout() = default;
  void check_size() const;

  std::vector<Axis> inputs_;
  std::vector<Axis> outputs_;
  std::vector<std::vector<Index>> bases_;  // [input][bit]
  std::vector<Repeat> repeats_;
};

}  // namespace bitlathe
