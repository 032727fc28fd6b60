#include "bitlathe/bundle.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "bundling/stored.hpp"
#include "jit/user_kernels.hpp"
#include "runtime/bundle/registry.hpp"

namespace bitlathe {
namespace {

std::string one_of(const bundle::File& file, std::string_view kind, std::string_view name) {
  const std::vector<std::string> names = bundle::names_in(file.contents(), kind);
  if (name.empty() && names.size() == 1) return names[0];
  if (std::ranges::count(names, name) > 0) return std::string(name);
  if (names.empty()) throw value_error("'{}' has no {}", file.name(), kind);
  throw value_error("'{}' has the {}s {}; {}", file.name(), kind, join(names, ", "),
                    name.empty() ? "say which" : text("none is '{}'", name));
}

}  // namespace

Bundle Bundle::load(const std::filesystem::path& path) {
  return Bundle(bundle::register_file(std::make_shared<bundle::File>(path, bundle::trusted_keys())));
}

Bundle Bundle::load(const std::filesystem::path& path, const std::vector<std::filesystem::path>& trusted_keys) {
  const auto file = std::make_shared<bundle::File>(path, bundle::read_public_keys(trusted_keys));
  file->require_signer(bundle::trusted_keys());
  return Bundle(bundle::register_file(file));
}

std::vector<std::string> Bundle::targets() const {
  const std::set<std::string> names = file_->contents().targets();
  return {names.begin(), names.end()};
}

std::vector<std::string> Bundle::kernels() const { return bundle::names_in(file_->contents(), "kernel"); }
std::vector<std::string> Bundle::models() const { return bundle::names_in(file_->contents(), "model"); }

Kernel Bundle::kernel(std::string_view name) const {
  const std::string found = one_of(*file_, "kernel", name);
  return Kernel(std::make_shared<UserKernel>(bundle::stored_program(*file_, found), found));
}

// A model's tiles were sized for all of their target's shared memory.
Model Bundle::model(std::string_view name, std::string_view device) const {
  const Device::Facts& facts = device_named(device).facts;
  std::vector<const Target*> targets = bundle::usable_targets(facts, file_.get());
  std::erase_if(targets, [&](const Target* built) {
    return built->family == Family::cuda && built->shared_limit > facts.target.shared_limit;
  });
  const std::shared_ptr<CompiledModel> compiled =
      model_from(bundle::stored_model(*file_, one_of(*file_, "model", name)), file_->name(),
                 {.device = &device_named(device), .bundled = targets.empty() ? nullptr : targets[0]});
  compiled->sources = {std::filesystem::absolute(file_->name())};
  return Model(compiled);
}

}  // namespace bitlathe
