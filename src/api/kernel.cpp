#include "bitlathe/kernel.hpp"

#include "base/support/text.hpp"
#include "base/types/array_view.hpp"
#include "compiler/lang/imports.hpp"
#include "jit/user_kernels.hpp"

namespace bitlathe {

Kernel Kernel::from_file(const std::filesystem::path& path, std::string_view name) {
  return Kernel(std::make_shared<UserKernel>(lang::read_program(path), std::string(name)));
}

Kernel Kernel::from_text(std::string_view source, std::string_view name) {
  return Kernel(std::make_shared<UserKernel>(lang::Program{make_source("<text>", source)}, std::string(name)));
}

void Kernel::run(const std::vector<Argument>& arguments, const KernelOptions& options) const {
  Call call{.constants = options.constants, .stream = options.stream};
  for (const Argument& argument : arguments) {
    if (const auto* weight = std::get_if<Weight>(&argument)) {
      call.add(impl_->weight_at(call.arguments.size()), *weight);
      continue;
    }
    bitlathe::Argument& next = call.arguments.emplace_back();
    if (const auto* integer = std::get_if<std::int64_t>(&argument)) next = *integer;
    if (const auto* real = std::get_if<double>(&argument)) next = *real;
    if (const auto* view = std::get_if<ArrayView>(&argument))
      next = checked(text("argument {}", call.arguments.size()), *view);
  }
  impl_->run(call, device_named(options.device.empty() ? call.place() : options.device));
}

}  // namespace bitlathe
