#include "runtime/bundle/registry.hpp"

#include <algorithm>

#include "base/support/environment.hpp"
#include "base/support/error.hpp"
#include "runtime/bundle/payloads.hpp"

namespace bitlathe::bundle {
namespace {

using Files = std::vector<std::shared_ptr<const File>>;

Files& registry() {
  static auto& files = *new Files;
  return files;
}

// A payload only ever saves time, so one that cannot be used costs a warning.
void register_payloads() {
  if (!has_payloads()) return;
  const std::vector<PublicKey> trusted = trusted_keys();
  for (const Payload& payload : chosen_payloads()) try {
      if (!payload.file.empty()) register_file(std::make_shared<File>(payload.file, trusted));
    } catch (const Error& error) {
      warn(text("the payload is skipped: {}", error.what()));
    }
}

// The probe starts the GPUs' drivers, which a process that keeps to the CPU is spared.
Files files_for(const Device::Facts& facts) {
  if (facts.target.simulated) return {};
  static std::once_flag probed;
  if (facts.target.family == Family::cuda || facts.target.family == Family::hip)
    std::call_once(probed, register_payloads);
  const auto lock = lock_registries();
  return registry();
}

// A bundle from a later release may have targets that this one lacks.
template <typename Wanted>
std::vector<Offer> best_first(const Device::Facts& facts, const Wanted& is_wanted) {
  std::multimap<std::pair<Fit, std::ptrdiff_t>, Offer> ranked;
  for (const std::shared_ptr<const File>& file : files_for(facts)) {
    for (const Entry& entry : file->contents().kernels) {
      if (!is_wanted(*file, entry)) continue;
      const auto built = std::ranges::find(all_targets(), entry.target, &Target::name);
      if (built == all_targets().end()) continue;
      const Fit fit = fit_of(*built, entry.is_portable, facts.target, facts.architecture);
      if (fit != Fit::none) ranked.insert({{fit, all_targets().end() - built}, {file, &entry, &*built}});
    }
  }
  std::vector<Offer> found;
  for (const auto& one : ranked) found.push_back(one.second);
  return found;
}

}  // namespace

std::shared_ptr<const File> register_file(const std::shared_ptr<const File>& file) {
  const auto lock = lock_registries();
  const auto found = std::ranges::find(registry(), file->head(), &File::head);
  return found != registry().end() ? *found : registry().emplace_back(file);
}

std::vector<Offer> offers(const Device::Facts& facts, const Request& request) {
  const std::string key = request.module.empty() ? "" : digest(request.key());
  return best_first(facts, [&](const File&, const Entry& entry) {
    return entry.request == key && (!key.empty() || request.name.empty() || entry.name == request.name) &&
           (request.target == nullptr || entry.target == request.target->name);
  });
}

std::vector<const Target*> usable_targets(const Device::Facts& facts, const File* only) {
  std::vector<const Target*> targets;
  for (const Offer& offer :
       best_first(facts, [&](const File& file, const Entry&) { return only == nullptr || &file == only; })) {
    if (std::ranges::count(targets, offer.built) == 0) targets.push_back(offer.built);
  }
  return targets;
}

std::vector<std::string> stored_choices(const Device::Facts& facts, const std::string& key) {
  std::vector<std::string> plans;
  const Files files = files_for(facts);
  for (auto file = files.rbegin(); file != files.rend(); ++file) {  // the user's own come after the payload
    const auto& choices = (*file)->contents().choices;
    for (auto next = choices.lower_bound({key, ""}); next != choices.end() && next->first == key; ++next)
      plans.push_back(next->second);
  }
  return plans;
}

Target as_run(const Target& built, const Device::Facts& facts) {
  Target target = built;
  target.shared_limit = std::min(built.shared_limit, facts.target.shared_limit);
  target.has_float64 &= facts.target.has_float64;
  return target;
}

std::string inventory() {
  const auto lock = lock_registries();
  return join(registry(), "\n", [](const std::shared_ptr<const File>& file) {
    std::map<std::string, std::set<std::string>> names;
    for (const Entry& entry : file->contents().kernels)
      names[entry.target + (entry.is_portable ? " (portable)" : "")].insert(entry.name);
    const auto listed = [](const auto& one) {
      return text("{}: {}", one.first, join(one.second, ", ", std::identity()));
    };
    return text("'{}' has {}", file->name(), names.empty() ? "no kernels" : "kernels for " + join(names, "; ", listed));
  });
}

}  // namespace bitlathe::bundle
