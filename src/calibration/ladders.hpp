// The schemes that a matrix may get.
#pragma once

#include <functional>

#include "calibration/matrices.hpp"

namespace bitlathe::calibration {

// A matrix's choices, from the narrowest. The list has one length for all matrices, but is empty for one that must
// stay in floats.
using Ladder = std::function<std::vector<Scheme>(const Matrix& matrix)>;

// One scheme for each width from 1 to 8.
std::vector<Scheme> all_widths(const Matrix& matrix);

// The same of ggml's types, from Q2_K to Q8_0.
std::vector<Scheme> all_ggml_types(const Matrix& matrix);

// One scheme, as `quantize` would have it.
Ladder one_format(const Format& format, std::optional<std::int64_t> group_size);

// One of ggml's types, or the nearest that suits K. As in llama.cpp, the outer matrices get 6 bits at least.
Ladder one_ggml_type(std::string_view name);

// For each weight, with its share of the tables.
double stored_bits(const Scheme& scheme);

// The squared error to expect, over the weights' own squares.
double expected_error(const Scheme& scheme);

}  // namespace bitlathe::calibration
