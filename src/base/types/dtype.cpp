#include "base/types/dtype.hpp"

#include <array>
#include <cstring>

#include "base/support/error.hpp"
#include "base/types/small_floats.hpp"

namespace bitlathe {
namespace {

struct Traits {
  std::string_view name;
  std::string_view short_name;
  int size;
  char family;  // b(ool), i(nt), u(int), f(loat)
};

constexpr std::array<Traits, dtype_count> traits{{
    {"bool", "bool", 1, 'b'},
    {"int8", "i8", 1, 'i'},
    {"uint8", "u8", 1, 'u'},
    {"int16", "i16", 2, 'i'},
    {"uint16", "u16", 2, 'u'},
    {"int32", "i32", 4, 'i'},
    {"uint32", "u32", 4, 'u'},
    {"int64", "i64", 8, 'i'},
    {"uint64", "u64", 8, 'u'},
    {"float16", "f16", 2, 'f'},
    {"bfloat16", "bf16", 2, 'f'},
    {"float32", "f32", 4, 'f'},
    {"float64", "f64", 8, 'f'},
    {"e4m3", "e4m3", 1, 'f'},
    {"e8m0", "e8m0", 1, 'f'},
}};

const Traits& traits_of(DType dtype) { return traits.at(static_cast<std::size_t>(dtype)); }

template <typename T>
T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <typename T>
void store(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

}  // namespace

std::string_view name_of(DType dtype) { return traits_of(dtype).name; }
std::string_view short_name_of(DType dtype) { return traits_of(dtype).short_name; }
int size_of(DType dtype) { return traits_of(dtype).size; }
bool is_float(DType dtype) { return traits_of(dtype).family == 'f'; }
bool is_signed_integer(DType dtype) { return traits_of(dtype).family == 'i'; }
bool is_unsigned_integer(DType dtype) { return traits_of(dtype).family == 'u'; }

std::optional<DType> find_dtype(std::string_view name) {
  for (std::size_t i = 0; i < traits.size(); ++i) {
    if (traits[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

double load_number(const void* address, DType dtype) {
  switch (dtype) {
    case DType::boolean:
    case DType::uint8: return load<std::uint8_t>(address);
    case DType::int8: return load<std::int8_t>(address);
    case DType::int16: return load<std::int16_t>(address);
    case DType::uint16: return load<std::uint16_t>(address);
    case DType::int32: return load<std::int32_t>(address);
    case DType::uint32: return load<std::uint32_t>(address);
    case DType::int64: return static_cast<double>(load<std::int64_t>(address));
    case DType::uint64: return static_cast<double>(load<std::uint64_t>(address));
    case DType::float16: return from_float16(load<std::uint16_t>(address));
    case DType::bfloat16: return from_bfloat16(load<std::uint16_t>(address));
    case DType::float32: return load<float>(address);
    case DType::float64: return load<double>(address);
    case DType::e4m3: return from_e4m3(load<std::uint8_t>(address));
    case DType::e8m0: return from_e8m0(load<std::uint8_t>(address));
  }
  throw type_error("{} is not a dtype", static_cast<int>(dtype));
}

void store_number(void* address, DType dtype, double value) {
  switch (dtype) {
    case DType::float16: store(address, to_float16(static_cast<float>(value))); break;
    case DType::bfloat16: store(address, to_bfloat16(static_cast<float>(value))); break;
    case DType::float32: store(address, static_cast<float>(value)); break;
    case DType::float64: store(address, value); break;
    case DType::e4m3:
    case DType::e8m0: throw type_error("cannot round {} to {}: that type is only read", value, name_of(dtype));
    default: {
      const auto whole = static_cast<std::int64_t>(value);
      std::memcpy(address, &whole, size_of(dtype));  // the low bytes, on a little-endian machine
    }
  }
}

}  // namespace bitlathe
