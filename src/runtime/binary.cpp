#include "runtime/binary.hpp"

#include "codegen/codegen.hpp"
#include "runtime/cuda/cuda.hpp"
#include "support/integers.hpp"

namespace bitlathe {
namespace {

std::optional<std::int64_t> number_before(std::string_view unit, std::string_view report) {
  const std::size_t end = report.rfind(unit);
  if (end == std::string_view::npos) return std::nullopt;
  report = report.substr(0, end);
  return parse_integer(report.substr(report.rfind(' ') + 1));
}

}  // namespace

Binary binary_of(const ir::Kernel& kernel, const Target& target) {
  if (target.family != Family::cuda) return {compile_binary(kernel, target)};
  const auto [code, report] = cuda::compile(codegen::source(kernel, target), target.architecture());
  return {code, number_before(" registers", report), number_before(" bytes spill stores", report)};
}

}  // namespace bitlathe
