#pragma once

#include <memory>
#include <string>

namespace bitlathe {

// A library opened at run time.
class SharedLibrary {
 public:
  // Throws with the loader's reason if it cannot be opened.
  explicit SharedLibrary(const std::string& name);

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

// The path of the binary that holds this function or variable.
std::string binary_holding(const void* address);

}  // namespace bitlathe
