#include "runtime/binary.hpp"

#include "base/support/error.hpp"
#include "base/support/integers.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/cpu/cpu.hpp"
#include "runtime/backends/cuda/cuda.hpp"
#include "runtime/backends/hip/hip.hpp"
#include "runtime/backends/opencl/opencl.hpp"
#include "runtime/backends/sycl/sycl.hpp"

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
  return binary_of(codegen::source(kernel, target), target);
}

std::string portable_form_of(const std::string& source, const Target& target) {
  if (target.family != Family::cuda) return opencl::stripped(opencl::compile_spirv(source));
  return cuda::compile(source, "compute" + target.architecture().substr(2)).code;
}

Binary binary_of(const std::string& source, const Target& target) {
  if (target.family == Family::cuda) {
    const auto [code, report] = cuda::compile(source, target.architecture());
    return {code, number_before(" registers", report), number_before(" bytes spill stores", report)};
  }
  if (target.family == Family::hip) {
    const std::string code = hip::compile(source, target.architecture());
    return {code, hip::figure_in(code, ".vgpr_count"), hip::figure_in(code, ".private_segment_fixed_size")};
  }
  if (target.family == Family::cpu) return {cpu::compile(source, target)};
  if (target.family == Family::sycl) return {sycl::compile(source)};
  if (target.has("spirv")) return {opencl::compile_spirv(source)};
  if (target.has("xe")) return {opencl::compile_for_intel(source, target.architecture())};
  throw value_error("only a device's driver makes a binary of OpenCL C; the target spirv has a portable one");
}

}  // namespace bitlathe
