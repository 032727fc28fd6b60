#include <charconv>

#include "base/support/integers.hpp"
#include "base/support/text.hpp"
#include "base/types/dtype.hpp"
#include "compiler/lang/lang.hpp"

namespace bitlathe::lang {
namespace {

struct Spelling {
  std::string operator()(std::monostate /*none*/) const { return "None"; }
  std::string operator()(bool truth) const { return truth ? "True" : "False"; }
  std::string operator()(std::int64_t integer) const { return std::to_string(integer); }
  std::string operator()(double real) const { return text("{:#}", real); }
  std::string operator()(const std::string& string) const { return text("{:?}", string); }
  std::string operator()(DType dtype) const { return std::string(name_of(dtype)); }
};

}  // namespace

Constant parse_constant(std::string_view spelling) {
  const std::string word = normalized(spelling);
  if (word == "none") return {};
  if (word == "true" || word == "false") return word == "true";
  if (const auto integer = parse_integer(word)) return *integer;
  if (const auto dtype = find_dtype(word.starts_with("t.") ? word.substr(2) : word)) return *dtype;
  double real = 0;
  const auto [stop, status] = std::from_chars(word.data(), word.data() + word.size(), real);
  return status == std::errc() && *stop == '\0' ? Constant(real) : Constant(std::string(spelling));
}

std::string to_string(const Constants& constants) {
  return join(constants, " ",
              [](const auto& entry) { return entry.first + "=" + std::visit(Spelling(), entry.second); });
}

}  // namespace bitlathe::lang
