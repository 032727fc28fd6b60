#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "bitlathe/array.hpp"

namespace bitlathe {

inline constexpr int dtype_count = static_cast<int>(DType::e8m0) + 1;

std::string_view name_of(DType dtype);        // "float16"
std::string_view short_name_of(DType dtype);  // "f16"
std::optional<DType> find_dtype(std::string_view name);
int size_of(DType dtype);  // bytes
bool is_float(DType dtype);
bool is_signed_integer(DType dtype);
bool is_unsigned_integer(DType dtype);
inline bool is_integer(DType dtype) { return is_signed_integer(dtype) || is_unsigned_integer(dtype); }
inline bool is_narrow_float(DType dtype) { return is_float(dtype) && size_of(dtype) < 4; }

// The number at `address`, which need not be aligned.
double load_number(const void* address, DType dtype);

// Stores `value`, rounded to nearest even. An integer type must be able to hold it; 8-bit floats are only ever read.
void store_number(void* address, DType dtype, double value);

}  // namespace bitlathe
