// What one element of a tensor is, in terms of its axes and of other tensors' elements. A convolution:
//
//   y[n, f, h, w] = sum over c, r, s of x[n, c, 2h + r, 2w + s] * weights[f, c, r, s]
//
// Indices are kept in a normal form, with their ranges. So a reshape and its inverse cancel, and composing two accesses
// is substitution. Nothing is lazy: both sides of a choice are computed, and so every index is in range.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/size.hpp"

namespace bitlathe::graph {

struct Tensor;
struct Node;

using Expr = std::shared_ptr<const Node>;
using Exprs = std::vector<Expr>;
using Key = std::pair<std::uint64_t, std::uint64_t>;  // equal for equal expressions

enum class Kind : std::uint8_t {
  // Indices, which are int64.
  size,       // numbers[0], which is not fixed
  axis,       // numbers: its id, and its extent
  sum,        // numbers: each operand's factor, and then a constant
  quotient,   // by numbers[0], rounding down
  remainder,  // of that
  clamped,    // into [0, numbers[0])
  checked,    // data as an index below numbers[0]. A negative one counts from the end; see Graph::check_indices
  // Values.
  number,      // numbers[0] has its bits; a small int64 is an index too
  inside,      // whether an index is in [0, numbers[0])
  load,        // (indices...)
  field,       // (byte, shift): numbers[0] bits of it
  dequantize,  // (code, zero, scale), as float32 or int32. numbers: the code's bits, and the scale's own dtype
  argument,    // numbers[0] of those that a kernel passes to one of its functions
  cast,
  bitcast,
  select,  // (condition, if true, if false)
  apply,
  reduce,   // (value, axes...). numbers[0] is the dtype of the tensors that it reads
  scatter,  // (value, destination...): only as the whole body of a scatter's updates. `numbers[0]`: it combines them
};

// functions.cpp has a line for each.
enum class Function : std::uint8_t {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  fmod,
  minimum,
  maximum,
  bit_and,
  bit_or,
  bit_xor,
  shift_left,
  shift_right,
  random,  // 32 bits, for a seed and a counter
  equal,
  not_equal,
  less,
  less_equal,
  power,
  exp,
  log,
  sqrt,
  erf,
  tanh,
  sin,
  cos,
  atan,
  floor,
  round,
};

struct Node {
  Kind kind = Kind::number;
  DType dtype = DType::int64;
  Exprs operands = {};
  Sizes numbers = {};
  Function function = Function::add;  // of apply, reduce and scatter
  Tensor* tensor = nullptr;

  // These follow from the rest.
  Size low = 0;  // bounds of an index
  Size high = 0;
  Shape axes = {};  // the ids of those that it depends on, in order
  int depth = 1;
  bool is_index = false;
  bool is_constant = true;  // no input of the model reaches it, nor a size that varies
  Key key = {};

  [[nodiscard]] std::int64_t first() const { return numbers[0].hint(); }  // where that is no size
};

Key key_of(std::string_view bytes);
Expr make(Node node);  // as it is
inline bool same(const Expr& a, const Expr& b) { return a->key == b->key; }

inline bool applies(const Expr& expr, Function function) {
  return expr->kind == Kind::apply && expr->function == function;
}

// Arithmetic on 16-bit floats is done in float32.
DType value_type(DType dtype);

Expr number(double value, DType dtype);
Expr whole(const Size& value);
std::optional<std::int64_t> known_integer(const Expr& expr);
std::optional<double> known_number(const Expr& expr);

// Of an integer that is a number or a size.
std::optional<Size> known_size(const Expr& expr);

// Of any expression of sizes and numbers, as a cast to int64 gives it.
Size as_size(const Expr& expr);

// With each size at its value of now, which the plan then needs.
Expr pinned(const Expr& expr);

Expr cast(const Expr& value, DType dtype);
Expr bitcast(const Expr& value, DType dtype);
Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false);
Expr call(Function function, const Expr& a, const Expr& b = nullptr);
Expr load(Tensor& tensor, const Exprs& index);
Expr identity_of(Function combine, DType dtype);

inline Expr operator+(const Expr& a, const Expr& b) { return call(Function::add, a, b); }
inline Expr operator-(const Expr& a, const Expr& b) { return call(Function::subtract, a, b); }
inline Expr operator*(const Expr& a, const Expr& b) { return call(Function::multiply, a, b); }
inline Expr operator/(const Expr& a, const Expr& b) { return call(Function::divide, a, b); }
inline Expr operator&(const Expr& a, const Expr& b) { return call(Function::bit_and, a, b); }
inline Expr operator|(const Expr& a, const Expr& b) { return call(Function::bit_or, a, b); }
inline Expr operator+(const Expr& a, double b) { return a + number(b, a->dtype); }
inline Expr operator-(const Expr& a, double b) { return a - number(b, a->dtype); }
inline Expr operator*(const Expr& a, double b) { return a * number(b, a->dtype); }
inline Expr operator/(const Expr& a, double b) { return a / number(b, a->dtype); }
inline Expr less(const Expr& a, const Expr& b) { return call(Function::less, a, b); }
inline Expr less(const Expr& a, double b) { return less(a, number(b, a->dtype)); }

inline Exprs operator+(Exprs first, const Exprs& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Each distinct node once, after its operands.
void visit(const Expr& root, const std::function<void(const Expr&)>& visitor);
Exprs find_all(const Expr& root, Kind kind);

// `replace` is asked about each node before its operands are rewritten, and gives null to go on into them.
Expr rewrite(const Expr& root, const std::function<Expr(const Expr&)>& replace);

Expr replaced(const Expr& root, const Expr& old, const Expr& fresh);

// Puts `values` in the place of `axes`, all at once.
Expr substitute(const Expr& root, const Exprs& axes, const Exprs& values);

bool depends_on(const Expr& expr, const Expr& axis);

}  // namespace bitlathe::graph
