#include "calibration/error_feedback.hpp"

#include <cmath>
#include <numeric>

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "base/types/rounding.hpp"
#include "calibration/storage.hpp"
#include "checkpoints/own.hpp"
#include "ops/requests.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "weights/saving.hpp"

namespace bitlathe::calibration {
namespace {

constexpr std::int64_t most_weights_at_once = 1 << 24;  // where rows can be taken apart
constexpr std::int64_t most_on_host = 1 << 22;
constexpr float largest_weight = 0x1p30F;

std::int64_t rows_in(const FloatRows& floats) {
  return std::transform_reduce(floats.begin(), floats.end(), std::int64_t{0}, std::plus(),
                               [](const ArrayView& matrix) { return matrix.shape[0]; });
}

// Calls visit(first row, their values) for runs of up to `panel` of the rows, from several threads.
void each_panel(const FloatRows& floats, std::int64_t first_row, std::int64_t count, const auto& visit) {
  const std::int64_t columns = floats[0].shape[1];
  cpu::parallel_for(ceil_div(count, panel), [&](std::int64_t run) {
    std::vector<float> values(std::min(panel, count - run * panel) * columns);
    for (std::int64_t i = 0; i * columns < std::ssize(values); ++i) {
      auto matrix = floats.begin();
      std::int64_t row = first_row + run * panel + i;
      while (row >= matrix->shape[0]) row -= matrix++->shape[0];
      read_row(*matrix, row, std::span(values).subspan(i * columns, columns));
    }
    visit(run * panel, values);
  });
}

Scheme with_room_for(const FloatRows& floats, Scheme scheme) {
  const std::int64_t rows = rows_in(floats);
  std::vector<float> of_panels(ceil_div(rows, panel));
  each_panel(floats, 0, rows, [&](std::int64_t first, std::span<const float> values) {
    of_panels[first / panel] = largest_magnitude(values);
  });
  const float largest = largest_magnitude(of_panels);
  if (!(largest <= largest_weight))
    throw value_error("it holds {}, but weights must be finite, and at most {}", largest, largest_weight);
  const bool suits_float16 = largest == 0 || (largest > 0x1p-16F * scheme.format.reach() && largest < 0x1p14F);
  if (suits_float16 || scheme.tables[scale_table] != DType::float16) return scheme;
  Scheme wide = make_stored_scheme(scheme.format, {rows, scheme.columns}, scheme.finest_group());
  std::ranges::replace_copy(scheme.tables, wide.tables.begin(), DType::float16, DType::bfloat16);
  return wide;
}

// Padded with zeros.
Array transposed_rows(Algebra& algebra, const FloatRows& floats, std::int64_t first_row, std::int64_t count) {
  const std::int64_t columns = floats[0].shape[1];
  Array whole = algebra.empty(DType::float32, {round_up(columns, panel), round_up(count, panel)});
  const std::int64_t width = std::min(round_up(most_on_host / columns + 1, panel), whole.view.shape[1]);
  const Array strip = algebra.empty(DType::float32, {columns, width});
  std::vector<float> on_host(columns * width);
  for (std::int64_t done = 0; done < count; done += width) {
    const std::int64_t rows = std::min(width, count - done);
    each_panel(floats, first_row + done, rows, [&](std::int64_t first, std::vector<float>& values) {
      values.resize(panel * columns);
      for (std::int64_t column = 0; column < columns; ++column) {
        for (std::int64_t i = 0; i < panel; ++i) on_host[column * width + first + i] = values[i * columns + column];
      }
    });
    algebra.upload(on_host.data(), strip.view);
    algebra.mix({strip.view}, column_slice(whole.view, done, round_up(rows, panel)));
  }
  return whole;
}

// Training tends to leave a column the smaller, the larger its inputs are.
Array guessed_pivots(Algebra& algebra, const ArrayView& weights, bool is_looked_up) {
  if (is_looked_up) return algebra.uploaded(std::vector<float>(weights.shape[0], 1));
  std::vector<float> pivots = algebra.row_dots(weights, weights);
  const double mean = (total_of(pivots) + 1e-30) / static_cast<double>(pivots.size());
  for (float& pivot : pivots) pivot = static_cast<float>(1 / std::sqrt(pivot / mean + 0.01));
  return algebra.uploaded(pivots);
}

// A run of rows on the device, from their floats to their codes.
class Sweep {
 public:
  Sweep(Algebra& algebra, const Storage& storage, Array weights, Array pivots, const std::optional<Factor>& factor)
      : algebra_(&algebra),
        storage_(&storage),
        columns_(storage.scheme.columns),
        spans_{storage.super_block, storage.scheme.finest_group(), panel},
        weights_(std::move(weights)),
        pivots_(std::move(pivots)),
        levels_(algebra.uploaded(storage.levels)),
        candidates_(algebra.empty(DType::float32, {std::ssize(storage.candidates), 3})),
        units_(algebra.empty(DType::float32, {2, ceil_div(columns_, spans_[0]), rows()})),
        tables_(algebra.empty(DType::float32, {2, ceil_div(columns_, spans_[1]), rows()})),
        places_(algebra.empty(DType::uint8, {rows(), weights_.view.shape[0]})) {
    algebra.upload(storage.candidates.data(), candidates_.view);
    if (!factor) return;
    lower_ = factor->lower.view;
    if (!factor->carried) own_carried_ = algebra.zeros(weights_.view.shape[0], rows());
    carried_ = factor->carried.value_or(own_carried_.view);
  }

  RoundedRows result() && {
    for (std::size_t step = 0; step < spans_.size() && !lower_; ++step) launch(step, 0, columns_);
    if (lower_) descend(0, 0, columns_);
    return {algebra_->downloaded<std::uint8_t>(places_.view), algebra_->downloaded(tables_.view),
            algebra_->downloaded(units_.view), rows()};
  }

 private:
  [[nodiscard]] std::int64_t rows() const { return weights_.view.shape[1]; }

  // Halving makes nearly all the feedback long products.
  void descend(std::size_t step, std::int64_t first, std::int64_t end) {
    for (; end - first <= spans_.at(step); ++step) {
      launch(step, first, end);
      if (step + 1 == spans_.size()) return;
    }
    const std::int64_t half = round_up(ceil_div(end - first, 2), spans_.at(step));
    const std::int64_t middle = first + half;
    descend(step, middle, end);
    algebra_->add_product(window(*lower_, middle, end - middle, first, half),
                          slice(weights_.view, middle, end - middle), slice(*carried_, first, half));
    descend(step, first, middle);
  }

  void launch(std::size_t step, std::int64_t first, std::int64_t end) {
    const Storage& storage = *storage_;
    const auto fields = [](const Ruler& ruler) {
      return std::array<Argument, 3>{ruler.mantissa_bits, ruler.lowest, ruler.highest};
    };
    const auto run = [&](const char* kernel, const auto&... rest) {
      algebra_->launch(
          rounding_step_request(kernel), weights_.view, carried_, pivots_.view, first, end, spans_.at(step),
          levels_.view, std::int64_t{storage.scheme.format.kind == Format::Kind::integer ? 1 : 0},
          static_cast<std::int64_t>(storage.shift), tables_.view, units_.view, spans_[1], spans_[0], rest...);
    };
    if (step == 0) run("choose_units", fields(storage.units), storage.finest_unit, storage.unit_share);
    if (step == 1) run("choose_grids", fields(storage.scales), candidates_.view);
    if (step == 2) run("round_panel", lower_, places_.view);
  }

  Algebra* algebra_;
  const Storage* storage_;
  std::int64_t columns_;
  std::array<std::int64_t, 3> spans_;  // that the three steps take
  Array weights_;
  Array pivots_;
  Array levels_;
  Array candidates_;
  Array units_;
  Array tables_;
  Array places_;
  Array own_carried_;
  std::optional<ArrayView> lower_;
  std::optional<ArrayView> carried_;
};

}  // namespace

WeightSource rounded(Algebra& algebra, const FloatRows& floats, Scheme scheme, std::optional<Statistics> statistics,
                     bool is_looked_up) {
  scheme = with_room_for(floats, std::move(scheme));
  const Storage storage(scheme);
  const std::int64_t rows = rows_in(floats);
  const bool has_drift = statistics && statistics->has_drift();
  const std::int64_t at_once = has_drift ? rows : round_up(most_weights_at_once / scheme.columns + 1, panel);
  const checkpoints::OwnParts parts({rows, scheme.columns}, scheme);
  std::optional<Factor> factor;
  for (std::int64_t first = 0; first < rows; first += at_once) {
    const std::int64_t count = std::min(at_once, rows - first);
    Array weights = transposed_rows(algebra, floats, first, count);
    if (statistics) factor = std::exchange(statistics, {})->factor(weights.view);
    Array pivots = factor ? factor->pivots : guessed_pivots(algebra, weights.view, is_looked_up);
    const RoundedRows result = Sweep(algebra, storage, std::move(weights), std::move(pivots), factor).result();
    cpu::parallel_for(ceil_div(count, panel), [&](std::int64_t run) {
      parts.put(first + run * panel, storage.slab_of(result, run * panel, std::min(panel, count - run * panel)));
    });
  }
  return source_of(parts.arrays);
}

}  // namespace bitlathe::calibration
