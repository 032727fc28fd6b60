// Users' own kernels: from a call to its launch.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bitlathe/weight.hpp"
#include "compiler/lang/outline.hpp"
#include "runtime/device.hpp"

namespace bitlathe {

struct Call {
  lang::Constants constants = {};
  std::vector<Argument> arguments = {};
  Stream stream = nullptr;
  std::vector<std::string> read_only = {};     // parameters that the kernel may not write
  std::map<std::string, Weight> weights = {};  // by parameter; their fields are among the arguments

  void add(const std::string& parameter, const Weight& weight);  // as the next argument

  // Where a weight is, or else the first array, or "cpu".
  [[nodiscard]] std::string place() const;
};

// The same for arrays of any alignment.
Request unaligned(Request request, const lang::Signature& signature);

// Threads may share one.
class UserKernel {
 public:
  UserKernel(lang::Program files, std::string wanted) : program(std::move(files)), name(std::move(wanted)) {}

  const lang::Program program;
  const std::string name;  // empty for the program's only kernel

  // Read once, for the first target that is asked about.
  [[nodiscard]] const lang::Signature& signature(const Target& target) const;

  // The name of the T.Weight whose first field is that argument.
  [[nodiscard]] std::string weight_at(std::size_t position) const;

  // Adds to the constants all that compiling must know of the arguments. Every call, compilation and tuning starts
  // here.
  [[nodiscard]] Request request(const Call& call, const Target& target) const;

  // The device's, found without hashing the program again.
  const Executable& executable(const Call& call, Device& device) const;

  void run(const Call& call, Device& device) const;

 private:
  mutable std::optional<lang::Signature> signature_;
  mutable std::map<std::pair<const Device*, std::string>, const Executable*> executables_;
};

}  // namespace bitlathe
