// The bundles that this process has loaded, and which of their kernels suit a device. Its payload is one of them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/bundle/file.hpp"
#include "runtime/device.hpp"

namespace bitlathe::bundle {

// A file stays registered until the process ends. If one with the same contents is registered, that is returned.
std::shared_ptr<const File> register_file(const std::shared_ptr<const File>& file);

struct Offer {
  std::shared_ptr<const File> file;
  const Entry* entry;
  const Target* built;
};

// Those that may be the request's, best first: the exact binary, a compatible one, a portable form. Of two that fit
// alike, the newer target leads.
std::vector<Offer> offers(const Device::Facts& facts, const Request& request);

// In the same order, the targets that some kernel suits the device for: of one file, or of all.
std::vector<const Target*> usable_targets(const Device::Facts& facts, const File* only = nullptr);

std::vector<std::string> stored_choices(const Device::Facts& facts, const std::string& key);

// A bundle's target, with nothing more than the device has.
Target as_run(const Target& built, const Device::Facts& facts);

// A line for each bundle, or nothing.
std::string inventory();

}  // namespace bitlathe::bundle
