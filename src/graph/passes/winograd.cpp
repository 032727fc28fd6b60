// Winograd's algorithm gets 4 outputs of a filter of 3 taps from 6 products, or of 4 taps from 7. A longer filter is
// several of 4. For tile t and point p, with B, G and A from Cook and Toom's interpolation:
//
//   v[t, p] = sum over j of B[p, j] x[4 t + j]        u[p] = sum over j of G[p, j] w[j]
//   m[t, p] = sum over the channels of v[t, p] u[p]   y[4 t + i] = sum over p of A[i, p] m[t, p]
//
// So m is a matmul for each point. A second axis would save less than its transforms cost.
#include "graph/passes/winograd.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace bitlathe::graph {
namespace {

constexpr std::int64_t tile_length = 4;
constexpr std::array<double, 6> finite_points{0, 1, -1, 0.5, -2, -0.5};  // infinity is the last point
constexpr double least_saving = 96;        // multiplications for each output, to pay for the transforms
constexpr std::int64_t fewest_tiles = 12;  // or the larger weights take longer to read than is saved
constexpr std::int64_t fewest_filters = 32;

// The three matrices, each with the points along its first axis.
class Interpolation {
 public:
  Interpolation(Graph& graph, std::int64_t taps) : graph_(&graph), points_(tile_length + taps - 1), taps_(taps) {}

  [[nodiscard]] Tensor& of_inputs() const {
    return table(points_, [&](std::int64_t point, std::int64_t j) { return vanishing_but_at(point)[j]; });
  }

  [[nodiscard]] Tensor& of_taps() const {
    return table(taps_, [&](std::int64_t point, std::int64_t j) {
      double scale = 1;
      for (std::int64_t other = 0; other < points_ - 1 && point < points_ - 1; ++other)
        scale *= other == point ? 1 : finite_points.at(point) - finite_points.at(other);
      return power(point, j, taps_) / scale;
    });
  }

  [[nodiscard]] Tensor& of_outputs() const {
    return table(tile_length, [&](std::int64_t point, std::int64_t i) { return power(point, i, tile_length); });
  }

 private:
  [[nodiscard]] double power(std::int64_t point, std::int64_t exponent, std::int64_t count) const {
    return point < points_ - 1 ? std::pow(finite_points.at(point), exponent) : exponent == count - 1 ? 1 : 0;
  }

  // The coefficients of the polynomial whose roots are the other finite points.
  [[nodiscard]] std::vector<double> vanishing_but_at(std::int64_t point) const {
    std::vector<double> terms(points_);
    terms[0] = 1;
    for (std::int64_t other = 0; other < points_ - 1; ++other) {
      for (std::int64_t j = points_; other != point && j-- > 0;)
        terms[j] = (j > 0 ? terms[j - 1] : 0) - terms[j] * finite_points.at(other);
    }
    return terms;
  }

  Tensor& table(std::int64_t columns, const std::function<double(std::int64_t, std::int64_t)>& entry) const {
    Exprs entries;
    for (std::int64_t i = 0; i < points_ * columns; ++i)
      entries.push_back(number(entry(i / columns, i % columns), DType::float32));
    return graph_->listed(DType::float32, entries, {points_, columns});
  }

  Graph* graph_;
  std::int64_t points_;
  std::int64_t taps_;
};

Expr sum_up_to(std::int64_t count, const std::function<Expr(const Expr&)>& term) {
  Expr sum = term(whole(0));
  for (std::int64_t i = 1; i < count; ++i) sum = sum + term(whole(i));
  return sum;
}

// An axis of the input whose index is an output's position plus a tap times the dilation.
struct Slide {
  std::size_t axis;
  Expr position;
  Expr tap;
  std::int64_t dilation;

  [[nodiscard]] std::int64_t taps() const { return std::min(extent_of(tap).hint(), tile_length); }
  [[nodiscard]] std::int64_t points() const { return tile_length + taps() - 1; }
  [[nodiscard]] Size pieces() const { return divided_up(extent_of(tap), tile_length); }
  [[nodiscard]] Size tiles() const { return divided_up(extent_of(position), tile_length * dilation); }

  // How many products an output takes, as a share of those that it would.
  [[nodiscard]] double share() const {
    return static_cast<double>((tiles() * dilation * points() * pieces()).most()) /
           static_cast<double>((extent_of(position) * extent_of(tap)).most());
  }
};

std::optional<Slide> best_slide(const Padded& x, const Product& product) {
  std::optional<Slide> best;
  for (std::size_t axis = 0; axis < x.index.size(); ++axis) {
    for (const Expr& position : product.rows) {
      for (const Expr& tap : product.k) {
        const std::optional<Sizes> steps = linear_in(x.index[axis], {position, tap});
        const auto moves = [&](const Expr& at) { return depends_on(at, position) || depends_on(at, tap); };
        if (!steps || !are_fixed(*steps) || (*steps)[0] != 1 || (*steps)[1] < 1 || (*steps)[2] != 0 ||
            extent_of(tap) < 3 || std::ranges::count_if(x.index, moves) > 1)
          continue;
        const Slide slide{axis, position, tap, (*steps)[1].hint()};
        if (!best || slide.share() <= best->share()) best = slide;
      }
    }
  }
  const bool pays = best && (1 - best->share()) * static_cast<double>(count_of(product.k).hint()) >= least_saving &&
                    count_of(product.rows).most() >= tile_length * fewest_tiles &&
                    count_of(product.columns) >= fewest_filters;
  return pays ? best : std::nullopt;
}

// The axes that `is_inner` picks go innermost, after the points, which are the last axis.
Tensor& add_with_points(Graph& graph, const Sizes& shape, const Expr& body, const std::function<bool(int)>& is_inner) {
  std::vector<int> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_partition(order, [&](int axis) { return axis + 1 == std::ssize(shape) || !is_inner(axis); });
  return graph.add({.shape = shape, .body = body, .is_stored = true, .order = order});
}

// v and m have the axes of x and y with tiles in the place of positions, and then a phase of the dilation and a point.
Expr winograd_element(Graph& graph, const Tensor& y, const Product& product, const Padded& x, const Slide& slide) {
  const Interpolation matrices(graph, slide.taps());
  const auto tiled = [&](Sizes shape, std::size_t axis, const Size& tiles) {
    shape[axis] = tiles;
    shape.insert(shape.end(), {slide.dilation, slide.points()});
    return shape;
  };
  const auto has_any = [](const Expr& index, const Exprs& axes) {
    return std::ranges::any_of(axes, std::bind_front(depends_on, index));
  };
  const Sizes v_shape = tiled(x.shape, slide.axis, slide.tiles() + slide.pieces() - 1);
  const Exprs v_axes = axes_of(v_shape);
  const Expr v_body = sum_up_to(slide.points(), [&](const Expr& j) {
    Exprs at(v_axes.begin(), v_axes.end() - 2);
    at[slide.axis] = (at[slide.axis] * whole(tile_length) + j) * whole(slide.dilation) + v_axes.end()[-2];
    return matrices.of_inputs()({v_axes.back(), j}) * x.element(at, number(0, DType::float32));
  });
  Tensor& v = add_with_points(graph, v_shape, v_body, [&](int axis) {
    return axis < std::ssize(x.index) && has_any(x.index[axis], product.k) && !has_any(x.index[axis], product.rows);
  });

  const std::size_t along = slide.position->first();
  const Sizes m_shape = tiled(y.shape, along, slide.tiles());
  const Exprs m_axes = axes_of(m_shape);
  const Expr piece = graph.fresh_axis(slide.pieces());
  Exprs v_index = x.index + Exprs(m_axes.end() - 2, m_axes.end());
  v_index[slide.axis] = m_axes[along] + piece;
  Exprs k = product.k;
  std::ranges::replace_if(k, std::bind_front(same, slide.tap), piece);
  std::erase_if(k, [](const Expr& axis) { return axis->kind != Kind::axis; });
  const Exprs u_index = product.columns + k + Exprs{m_axes.back()};
  const Expr u_body = sum_up_to(slide.taps(), [&](const Expr& j) {
    const Expr tap = piece * whole(tile_length) + j;
    const Expr weight = substitute(product.b, {slide.tap}, {clamped(tap, extent_of(slide.tap))});
    return matrices.of_taps()({m_axes.back(), j}) *
           select(inside(tap, extent_of(slide.tap)), weight, number(0, DType::float32));
  });
  Tensor& u = graph.compute(DType::float32, extents_of(u_index),
                            [&](const Exprs& at) { return substitute(u_body, u_index, at); });
  const Expr m_body = make({Kind::reduce, DType::float32, Exprs{v(v_index) * u(u_index)} + k, y.body->numbers});
  Tensor& m = add_with_points(graph, m_shape, m_body, [&](int axis) { return has_any(m_axes[axis], product.columns); });
  m.operators = y.operators;

  const Exprs place = digits(slide.position, {slide.tiles(), tile_length, slide.dilation});
  return sum_up_to(slide.points(), [&](const Expr& point) {
    Exprs at = axes_of(y.shape) + Exprs{place[2], point};
    at[along] = place[0];
    return matrices.of_outputs()({point, place[1]}) * m(at);
  });
}

}  // namespace

Expr by_winograd(Graph& graph, const Tensor& y, const Product& product, const Padded& x) {
  const std::optional<Slide> slide = best_slide(x, product);
  return slide ? winograd_element(graph, y, product, x, *slide) : nullptr;
}

}  // namespace bitlathe::graph
