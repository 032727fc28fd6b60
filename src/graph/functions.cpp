#include "graph/functions.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe::graph {
namespace {

using ir::OpCode;

struct Entry {
  std::string_view spelling;
  OpCode code = OpCode::call;  // the IR's, or one that takes the same types. `call` stands for float32 alone
  double (*real)(double, double) = nullptr;  // for floats, in place of that
};

constexpr std::array<Entry, static_cast<int>(Function::round) + 1> entries{{
    {"{} + {}", OpCode::add},
    {"{} - {}", OpCode::subtract},
    {"{} * {}", OpCode::multiply},
    {"{} / {}", OpCode::divide},
    {"{} // {}", OpCode::floor_divide},
    {"{} % {}", OpCode::modulo},
    {"F.fmod({}, {})", OpCode::divide, [](double a, double b) { return std::fmod(a, b); }},
    {"F.minimum({}, {})", OpCode::minimum, [](double a, double b) { return a < b || std::isnan(a) ? a : b; }},
    {"F.maximum({}, {})", OpCode::maximum, [](double a, double b) { return a > b || std::isnan(a) ? a : b; }},
    {"{} & {}", OpCode::bit_and},
    {"{} | {}", OpCode::bit_or},
    {"{} ^ {}", OpCode::bit_xor},
    {"{} << {}", OpCode::shift_left},
    {"{} >> {}", OpCode::shift_right},
    {"T.int64(T.random_bits({}, {}))", OpCode::bit_xor},  // never a constant
    {"{} == {}", OpCode::equal},
    {"{} != {}", OpCode::not_equal},
    {"{} < {}", OpCode::less},
    {"{} <= {}", OpCode::less_equal},
    {"F.power({}, {})", OpCode::call, [](double a, double b) { return std::pow(a, b); }},
    {"F.exp({})", OpCode::divide, [](double a, double) { return std::exp(a); }},
    {"F.log({})", OpCode::divide, [](double a, double) { return std::log(a); }},
    {"F.sqrt({})", OpCode::divide, [](double a, double) { return std::sqrt(a); }},
    {"T.erf({})", OpCode::call, [](double a, double) { return std::erf(a); }},
    {"T.tanh({})", OpCode::call, [](double a, double) { return std::tanh(a); }},
    {"T.sin({})", OpCode::call, [](double a, double) { return std::sin(a); }},
    {"T.cos({})", OpCode::call, [](double a, double) { return std::cos(a); }},
    {"F.atan({})", OpCode::call, [](double a, double) { return std::atan(a); }},
    {"T.floor({})", OpCode::call, [](double a, double) { return std::floor(a); }},
    {"T.round({})", OpCode::call, [](double a, double) { return std::nearbyint(a); }},
}};

const Entry& entry_of(Function function) { return entries.at(static_cast<int>(function)); }

}  // namespace

std::string_view spelling_of(Function function) { return entry_of(function).spelling; }

std::size_t code_size_of(Function function) {
  constexpr std::array series{Function::power, Function::exp, Function::log,  Function::erf,   Function::tanh,
                              Function::sin,   Function::cos, Function::atan, Function::random};
  return std::ranges::find(series, function) != series.end() ? 15 : 1;
}

DType result_type(Function function, DType dtype) {
  const OpCode code = entry_of(function).code;
  if (code == OpCode::call ? dtype != DType::float32 : ir::binary_function(code, dtype) == nullptr)
    throw type_error("it is not supported for {}", name_of(dtype));
  return is_comparison(code) ? DType::boolean : dtype;
}

void compute(Function function, DType dtype, const ir::Bits* a, const ir::Bits* b, ir::Bits* result, int count) {
  const Entry& entry = entry_of(function);
  if (entry.real == nullptr || !is_float(dtype)) return ir::binary_function(entry.code, dtype)(a, b, result, count);
  for (int i = 0; i < count; ++i)
    result[i] = ir::bits_of_float(dtype, entry.real(load_number(a + i, dtype), load_number(b + i, dtype)));
}

}  // namespace bitlathe::graph
