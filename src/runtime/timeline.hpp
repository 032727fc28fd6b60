// What the queues and the tiers did, and when, in the JSON format of Chrome's traces.
#pragma once

#include <chrono>
#include <filesystem>
#include <string_view>

namespace bitlathe {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

namespace timeline {

void start();

// Adds a span that ends now, if a timeline has been started. It keeps the first million.
void add(std::string_view device, std::string_view track, std::string_view name, Clock::time_point began);

void finish(const std::filesystem::path& path);

}  // namespace timeline
}  // namespace bitlathe
