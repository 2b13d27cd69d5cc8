// Custom ops for Abele, in C++. See docs/custom-ops.md.
//
//   abele::Tensors forward(const abele::Tensors &inputs, const abele::Attributes &attributes);
//   static abele::Op<forward> op("com.example", "MyOp", 1);
//
// Only torch's stable ABI is used, so a library keeps working when torch is upgraded.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <cstdint>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

// Two libraries must never share a definition from here: they may have been built from different releases.
#pragma GCC visibility push(hidden)
namespace abele {

using Tensor = torch::stable::Tensor;
using Tensors = std::vector<Tensor>;

// An op's attributes. T is an arithmetic type, std::string, or a std::vector of either.
class Attributes {
public:
  Attributes(const std::vector<std::string> &names, const std::string &kinds, const std::vector<int64_t> &counts,
             const std::vector<double> &floats, const std::vector<int64_t> &ints,
             const std::vector<std::string> &strings) {
    size_t nextFloat = 0, nextInt = 0, nextString = 0;
    for (size_t i = 0; i < names.size(); ++i) {
      Value &value = values_[names[i]];
      for (int64_t n = 0; n < counts.at(i); ++n) {
        if (kinds.at(i) == 'f') value.floats.push_back(floats.at(nextFloat++));
        else if (kinds.at(i) == 'i') value.ints.push_back(ints.at(nextInt++));
        else value.strings.push_back(strings.at(nextString++));
      }
    }
  }

  bool has(const std::string &name) const { return values_.count(name) != 0; }

  // Throws if the attribute is missing or has another type. An int may be read as a float.
  template <typename T> T get(const std::string &name) const {
    if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string>) {
      const std::vector<T> items = list<T>(name);
      if (items.size() != 1) fail(name, "is a list, but one value is expected");
      return items[0];
    } else {
      return list<typename T::value_type>(name);
    }
  }

  template <typename T> T get(const std::string &name, T fallback) const {
    return has(name) ? get<T>(name) : std::move(fallback);
  }

private:
  struct Value {
    std::vector<double> floats;
    std::vector<int64_t> ints;
    std::vector<std::string> strings;
  };

  template <typename T> std::vector<T> list(const std::string &name) const {
    if (!has(name)) fail(name, "is missing");
    const Value &value = values_.at(name);
    if constexpr (std::is_same_v<T, std::string>) {
      if (!value.floats.empty() || !value.ints.empty()) fail(name, "is a number, but a string is expected");
      return value.strings;
    } else {
      if (!value.strings.empty()) fail(name, "is a string, but a number is expected");
      if (!value.floats.empty()) {
        if (std::is_integral_v<T>) fail(name, "is a float, but an int is expected");
        return std::vector<T>(value.floats.begin(), value.floats.end());
      }
      for (const int64_t item : value.ints) {
        if (std::is_integral_v<T> && static_cast<int64_t>(static_cast<T>(item)) != item) fail(name, "is out of range");
      }
      return std::vector<T>(value.ints.begin(), value.ints.end());
    }
  }

  [[noreturn]] static void fail(const std::string &name, const char *reason) {
    throw std::runtime_error("attribute '" + name + "' " + reason);
  }

  std::map<std::string, Value> values_;
};

// Registers an op when the library is loaded. Tensors arrive contiguous and on the CPU.
//
//   Tensors forward(const Tensors &inputs, const Attributes &);
//   Tensors gradient(const Tensors &grads, const Tensors &inputs, const Tensors &outputs, const Attributes &);
//
// `gradient` returns the gradients of the inputs in order; it may stop short of those that have none.
template <auto forward, auto gradient = nullptr> class Op {
public:
  Op(const std::string &domain, const std::string &name, int version) {
    const std::string suffix = hex(domain) + "_" + hex(name) + "_" + std::to_string(version);
    // An exception that left a static initialiser would end the process.
    try {
      define("forward_" + suffix, "Tensor[] inputs", TORCH_BOX(&callForward));
      if constexpr (!std::is_null_pointer_v<decltype(gradient)>) {
        define("gradient_" + suffix, "Tensor[] grads, Tensor[] inputs, Tensor[] outputs", TORCH_BOX(&callGradient));
      }
    } catch (const std::exception &) {
      std::fprintf(stderr, "abele: custom op %s::%s (version %d) is already loaded; the first one stays in use.\n",
                   domain.c_str(), name.c_str(), version);
    }
  }

private:
  using Strings = std::vector<std::string>;
  using Ints = std::vector<int64_t>;
  using Floats = std::vector<double>;

  static Tensors callForward(Tensors inputs, Strings names, std::string kinds, Ints counts, Floats floats, Ints ints,
                             Strings strings) {
    return forward(inputs, Attributes(names, kinds, counts, floats, ints, strings));
  }

  static Tensors callGradient(Tensors grads, Tensors inputs, Tensors outputs, Strings names, std::string kinds,
                              Ints counts, Floats floats, Ints ints, Strings strings) {
    return gradient(grads, inputs, outputs, Attributes(names, kinds, counts, floats, ints, strings));
  }

  static void define(const std::string &name, const std::string &tensors,
                     void (*kernel)(StableIValue *, uint64_t, uint64_t)) {
    using Library = torch::stable::detail::StableLibrary;
    const std::string schema =
        name + "(" + tensors + ", str[] names, str kinds, int[] counts, float[] floats, int[] ints, str[] strings)" +
        " -> Tensor[]";
    // Never freed: destroying a Library removes its ops, and at exit torch may be gone first.
    (new Library(Library::Kind::FRAGMENT, "abele_custom", nullptr, __FILE__, __LINE__))->def(schema.c_str());
    (new Library(Library::Kind::IMPL, "abele_custom", "CompositeExplicitAutograd", __FILE__, __LINE__))
        ->impl(name.c_str(), kernel);
  }

  static std::string hex(const std::string &text) {
    std::string digits;
    for (const unsigned char byte : text) {
      digits += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
    return digits;
  }
};

} // namespace abele
#pragma GCC visibility pop
