// Rounds a matrix one column at a time, from the last. The columns that are left make up for each one's error, as far
// as their inputs predict its input. This is GPTQ in the form of LDLQ, which needs no inverse of the Hessian.
//
// A group's scale is searched when its turn comes, so that it suits the values with what has been fed back to them.
#pragma once

#include "base/types/weight_source.hpp"
#include "calibration/statistics.hpp"

namespace bitlathe::calibration {

// Matrices of floats on the host, with equal K, whose rows follow one another.
using FloatRows = std::vector<ArrayView>;

// One weight with all their rows. With no statistics there is no feedback, and a column of small weights is taken to
// have large inputs, unless the matrix `is_looked_up`. Weights too large or too small for float16 scales get one level
// of bfloat16 ones.
WeightSource rounded(Algebra& algebra, const FloatRows& floats, Scheme scheme, std::optional<Statistics> statistics,
                     bool is_looked_up = false);

}  // namespace bitlathe::calibration
