#include "compiler/ir/arithmetic.hpp"

#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <type_traits>

#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "base/types/small_floats.hpp"

namespace bitlathe::ir {
namespace {

template <typename T>
T unpack(Bits bits) {
  T value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <typename T>
Bits pack(T value) {
  Bits bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

// Wraps a function of two lanes, which must hold no state.
template <typename T, typename Function>
LaneFunction each_lane(Function /*function*/) {
  return [](const Bits* a, const Bits* b, Bits* result, int count) {
    for (int i = 0; i < count; ++i) result[i] = pack(Function()(unpack<T>(a[i]), unpack<T>(b[i])));
  };
}

template <typename Visit>
LaneFunction with_type(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::boolean: return visit(bool{});
    case DType::int8: return visit(std::int8_t{});
    case DType::uint8: return visit(std::uint8_t{});
    case DType::int16: return visit(std::int16_t{});
    case DType::uint16: return visit(std::uint16_t{});
    case DType::int32: return visit(std::int32_t{});
    case DType::uint32: return visit(std::uint32_t{});
    case DType::int64: return visit(std::int64_t{});
    case DType::uint64: return visit(std::uint64_t{});
    case DType::float32: return visit(float{});
    case DType::float64: return visit(double{});
    default: return nullptr;
  }
}

template <typename T>
T floor_divide(T a, T b) {
  if (b == 0) return 0;
  if constexpr (std::is_signed_v<T>) {
    if (b == -1) return static_cast<T>(-static_cast<Bits>(a));
    return static_cast<T>(a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0));
  }
  return static_cast<T>(a / b);
}

template <typename T>
LaneFunction integer_function(OpCode code) {
  constexpr Bits counts = sizeof(T) * 8 - 1;
  switch (code) {
    case OpCode::add: return each_lane<T>([](Bits a, Bits b) { return static_cast<T>(a + b); });
    case OpCode::subtract: return each_lane<T>([](Bits a, Bits b) { return static_cast<T>(a - b); });
    case OpCode::multiply: return each_lane<T>([](Bits a, Bits b) { return static_cast<T>(a * b); });
    case OpCode::floor_divide: return each_lane<T>([](T a, T b) { return floor_divide(a, b); });
    case OpCode::modulo:
      return each_lane<T>([](T a, T b) { return static_cast<T>(b == 0 ? 0 : a - Bits(floor_divide(a, b)) * b); });
    case OpCode::shift_left: return each_lane<T>([](Bits a, Bits b) { return static_cast<T>(a << (b & counts)); });
    case OpCode::shift_right: return each_lane<T>([](T a, Bits b) { return static_cast<T>(a >> (b & counts)); });
    default: return nullptr;
  }
}

template <typename T>
LaneFunction float_function(OpCode code) {
  switch (code) {
    case OpCode::add: return each_lane<T>(std::plus<T>());
    case OpCode::subtract: return each_lane<T>(std::minus<T>());
    case OpCode::multiply: return each_lane<T>(std::multiplies<T>());
    case OpCode::divide: return each_lane<T>(std::divides<T>());
    default: return nullptr;
  }
}

template <typename To, typename From>
To convert(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    if (std::isnan(value)) return 0;
    if (value <= static_cast<From>(std::numeric_limits<To>::min())) return std::numeric_limits<To>::min();
    if (value >= static_cast<From>(std::numeric_limits<To>::max())) return std::numeric_limits<To>::max();
  }
  return static_cast<To>(value);
}

}  // namespace

LaneFunction binary_function(OpCode code, DType dtype) {
  if (!is_float(dtype)) {
    if (code == OpCode::bit_and) return each_lane<Bits>(std::bit_and<>());
    if (code == OpCode::bit_or) return each_lane<Bits>(std::bit_or<>());
    if (code == OpCode::bit_xor) return each_lane<Bits>(std::bit_xor<>());
  }
  return with_type(dtype, [code]<typename T>(T) -> LaneFunction {
    switch (code) {
      case OpCode::equal: return each_lane<T>(std::equal_to<T>());
      case OpCode::not_equal: return each_lane<T>(std::not_equal_to<T>());
      case OpCode::less: return each_lane<T>(std::less<T>());
      case OpCode::less_equal: return each_lane<T>(std::less_equal<T>());
      case OpCode::minimum: return each_lane<T>([](T a, T b) { return a < b ? a : b; });
      case OpCode::maximum: return each_lane<T>([](T a, T b) { return a > b ? a : b; });
      default: break;
    }
    if constexpr (std::is_floating_point_v<T>) {
      return float_function<T>(code);
    } else if constexpr (!std::is_same_v<T, bool>) {
      return integer_function<T>(code);
    }
    return nullptr;
  });
}

LaneFunction cast_function(DType from, DType to) {
  if (to == DType::float32) {
    if (from == DType::float16) return each_lane<std::uint16_t>([](auto a, auto) { return from_float16(a); });
    if (from == DType::bfloat16) return each_lane<std::uint16_t>([](auto a, auto) { return from_bfloat16(a); });
  }
  if (from == DType::float32) {
    if (to == DType::float16) return each_lane<float>([](auto a, auto) { return to_float16(a); });
    if (to == DType::bfloat16) return each_lane<float>([](auto a, auto) { return to_bfloat16(a); });
  }
  return with_type(from, [to]<typename From>(From) {
    return with_type(to, []<typename To>(To) { return each_lane<From>([](From a, From) { return convert<To>(a); }); });
  });
}

Bits bits_of_integer(DType dtype, std::int64_t value) {
  if (is_float(dtype)) return bits_of_float(dtype, static_cast<double>(value));
  if (dtype == DType::boolean) return value != 0 ? 1 : 0;
  return static_cast<Bits>(value) & (~Bits{0} >> (64 - 8 * size_of(dtype)));
}

Bits bits_of_float(DType dtype, double value) {
  Bits bits = 0;
  store_number(&bits, dtype, value);
  return bits;
}

std::int64_t integer_of(DType dtype, Bits bits) {
  const int unused = is_signed_integer(dtype) ? 64 - 8 * size_of(dtype) : 0;
  return static_cast<std::int64_t>(bits << unused) >> unused;
}

bool fits(DType dtype, std::int64_t value) {
  if (is_float(dtype)) return true;
  return integer_of(dtype, bits_of_integer(dtype, value)) == value && (value >= 0 || is_signed_integer(dtype));
}

std::string show_number(DType dtype, Bits bits) {
  if (dtype == DType::float64) return text("{}", unpack<double>(bits));
  if (is_float(dtype)) return text("{}", static_cast<float>(load_number(&bits, dtype)));
  return is_signed_integer(dtype) ? std::to_string(integer_of(dtype, bits)) : std::to_string(bits);
}

}  // namespace bitlathe::ir
