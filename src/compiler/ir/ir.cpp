#include "compiler/ir/ir.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::ir {

int Type::size() const { return size_of(dtype) * lanes; }

std::string Type::to_string() const {
  constexpr std::array spaces{"", "global *", "shared *", "local *", "fragment *"};
  return text("{}{}{}", spaces.at(static_cast<int>(space)), bitlathe::name_of(dtype),
              lanes > 1 ? text("[{}]", lanes) : "");
}

std::int64_t Tile::count() const { return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()); }

std::string_view name_of(OpCode code) {
  constexpr std::array names{
      "add",         "subtract",     "multiply",    "divide",    "floor_divide", "modulo",      "minimum",
      "maximum",     "and",          "or",          "xor",       "shift_left",   "shift_right", "equal",
      "not_equal",   "less",         "less_equal",  "select",    "cast",         "bitcast",     "vector",
      "extract",     "thread_index", "block_index", "offset",    "element",      "peer",        "allocate",
      "load",        "store",        "atomic",      "for",       "while",        "if",          "call",
      "assert",      "print",        "check_index", "parallel",  "copy",         "gemm",        "decode",
      "reduce",      "per_thread",   "shuffle",     "sync_warp", "fence",        "barrier",     "cluster_arrive",
      "cluster_wait"};
  static_assert(names.size() == static_cast<std::size_t>(OpCode::cluster_wait) + 1);
  return names.at(static_cast<std::size_t>(code));
}

bool Kernel::is_pure(const Op& op) const {
  return op.code <= OpCode::peer || (op.code == OpCode::call && callee(op).pure);
}

bool Kernel::is_pure(const Region& region) const {
  return std::ranges::all_of(region.ops, [&](const Op& op) { return is_pure(op); });
}

}  // namespace bitlathe::ir
