#include "runtime/bundle/payloads.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include "base/support/error.hpp"
#include "base/support/shared_library.hpp"
#include "bitlathe/probe.h"
#include "runtime/hardware/hardware.hpp"

namespace bitlathe::bundle {
namespace {

namespace fs = std::filesystem;

fs::path library_folder() {
  static const fs::path folder =
      fs::absolute(binary_holding(reinterpret_cast<const void*>(&chosen_payloads))).parent_path();
  return folder;
}

// Empty if there is none.
fs::path payload_for(const Target& target) {
  std::string folder = target.name;
  std::ranges::replace(folder, ':', '-');
  const fs::path file = (library_folder() / "../payloads" / folder / "kernels.bundle").lexically_normal();
  std::error_code missing;
  return exists(file, missing) ? file : fs::path();
}

std::vector<Hardware> probed() {
  decltype(&bitlathe_probe) probe = nullptr;
  SharedLibrary(library_folder() / "libbitlathe_probe.so").bind(probe, "bitlathe_probe");
  std::string report(1 << 16, '\0');
  report.resize(std::min(probe(report.data(), report.size()), report.size() - 1));
  std::vector<Hardware> found;
  std::istringstream lines(report);
  for (std::array<std::string, 4> words; std::getline(lines, words[0], '\t') && std::getline(lines, words[1], '\t') &&
                                         std::getline(lines, words[2], '\t') && std::getline(lines, words[3]);)
    found.push_back({words[0], words[3], words[2], target_named(words[1])});
  return found;
}

Payload choose(const Hardware& device) {
  const Target& target = device.target;
  const std::string cause = forced_target(target.family) != nullptr
                                ? text("BITLATHE_TARGET is {}", target.name)
                                : text("the probe found {} ({})", target.name, device.model);
  if (target.family == Family::cpu)
    return {device.name, target.name, {}, text("the library itself has the kernels, as {}", cause)};
  std::pair<Fit, const Target*> best{Fit::none, nullptr};
  for (const Target& built : all_targets()) {
    const Fit fit = std::min(fit_of(built, false, target, device.architecture),
                             has_portable_form(built) ? fit_of(built, true, target, device.architecture) : Fit::none);
    if (fit != Fit::none && fit <= best.first && !payload_for(built).empty()) best = {fit, &built};
  }
  if (best.second == nullptr)
    return {device.name, target.name, {}, text("none suits, so kernels are compiled at first use; {}", cause)};
  constexpr std::array forms{"its own binaries", "compatible binaries", "portable code"};
  return {device.name, best.second->name, payload_for(*best.second),
          text("{}, with {}, as {}", best.second->name, forms.at(static_cast<int>(best.first)), cause)};
}

}  // namespace

std::vector<Payload> chosen_payloads() {
  std::vector<Hardware> devices = probed();
  const Target* forced = forced_target();
  if (forced != nullptr &&
      std::ranges::none_of(devices, [&](const Hardware& one) { return one.target.family == forced->family; }))
    devices.push_back({forced->name.substr(0, forced->name.find(':')), "", forced->architecture(), *forced});
  std::vector<Payload> payloads(devices.size());
  std::ranges::transform(devices, payloads.begin(), choose);
  return payloads;
}

bool has_payloads() {
  std::error_code missing;
  return is_directory(library_folder() / "../payloads", missing);
}

}  // namespace bitlathe::bundle
