#include "graph/emit/runs.hpp"

#include "base/types/dtype.hpp"

namespace bitlathe::graph {
namespace {

constexpr std::int64_t lane_id = -1;  // no other axis has it

}  // namespace

Runs::Runs(const Expr& whole, std::int64_t width)
    : whole_(whole),
      lane_(axis(lane_id, surely_divides(width, extent_of(whole)) ? width : 1)),
      run_(axis(whole->first(), extent_of(whole) / extent_of(lane_))) {}

Expr Runs::cut(const Expr& expr) const {
  return substitute(expr, {whole_}, {weighted_sum({run_, lane_}, {width(), 1})});
}

Expr Runs::start(const Tensor& tensor, const Expr& offset) const {
  const bool has_floats = value_type(tensor.storage) == DType::float32 && size_of(tensor.storage) >= 2;
  if (!depends_on(offset, lane_) || !(has_floats || tensor.storage == DType::int8)) return nullptr;
  const Expr first = weighted_sum({offset, lane_}, {1, -1});
  const bool is_aligned = known_integer(remainder(first, width())) == 0 && surely_divides(width(), tensor.offset);
  return is_aligned && !depends_on(first, lane_) && find_all(first, Kind::argument).empty() ? first : nullptr;
}

}  // namespace bitlathe::graph
