#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace bitlathe {

// A library opened at run time.
class SharedLibrary {
 public:
  // Throws with the loader's reason if it cannot be opened.
  explicit SharedLibrary(const std::string& name);
  // They go through sealed memory and no file, so nobody can change them on the way.
  static SharedLibrary from_bytes(std::string_view bytes);

  // Points `function` at the symbol `name`, or throws.
  template <typename Function>
  void bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(symbol(name));
  }

 private:
  [[nodiscard]] void* symbol(const char* name) const;

  std::string name_;
  std::shared_ptr<void> handle_;
};

// A function of such a library that returns a status. Calling it hands that to `check`, with its name.
template <void (*check)(int, std::string_view), typename... Parameters>
class CheckedFunction {
 public:
  CheckedFunction(const SharedLibrary& library, const char* name) : name_(name) { library.bind(unchecked, name); }
  void operator()(Parameters... arguments) const { check(unchecked(arguments...), name_); }

  int (*unchecked)(Parameters...) = nullptr;

 private:
  const char* name_;
};

// The path of the binary that holds this function or variable.
std::string binary_holding(const void* address);

}  // namespace bitlathe
