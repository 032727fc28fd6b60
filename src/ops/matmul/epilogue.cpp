#include "ops/matmul/epilogue.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "compiler/lang/outline.hpp"
#include "runtime/arrays.hpp"

namespace bitlathe {

Epilogue Epilogue::of_tokens(std::int64_t first, std::int64_t count) const {
  Epilogue part = *this;
  part.y = slice(y, first, count);
  for (std::optional<ArrayView>* array :
       {&part.residual, &part.x_scales, &part.norm.normed, &part.norm.squares, &part.norm.x_squares}) {
    if (*array) *array = slice(**array, first, count);
  }
  return part;
}

EpilogueForm Epilogue::form() const {
  return {y.dtype,
          dtype_of(bias),
          dtype_of(residual),
          dtype_of(norm.weight),
          dtype_of(norm.normed),
          x_scales.has_value(),
          norm.x_squares.has_value(),
          activation,
          gated};
}

std::array<Argument, 12> Epilogue::fields(std::int64_t k) const {
  return {x_scales,
          norm.x_squares,
          bias,
          residual,
          Argument::output(y),
          norm.weight,
          norm.normed,
          norm.squares,
          norm.weight_scale * norm.weight_scale / static_cast<double>(k),
          norm.weight_scale * norm.weight_scale * norm.epsilon,
          std::int64_t{activation},
          std::int64_t{gated ? 1 : 0}};
}

int activation_number(std::string_view name) {
  if (name.empty()) return 0;
  static const std::vector<std::string> names = lang::strings_in("matmul.activation_functions", "NAMES");
  const auto found = std::ranges::find(names, normalized(name));
  if (found != names.end()) return static_cast<int>(found - names.begin());
  throw value_error("activation is '{}' but must be None or one of {}; to round x, use `activations`", name,
                    join(names, ", "));
}

}  // namespace bitlathe
