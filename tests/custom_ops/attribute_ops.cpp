// Ops that exercise every type of attribute, in the domain that the acceptance tests use.
#include <abele/custom_op.h>

#include <numeric>

namespace {

using abele::Attributes;
using abele::Tensor;
using abele::Tensors;
using Floats = std::vector<float>;
using Ints = std::vector<int64_t>;
using Strings = std::vector<std::string>;
using torch::headeronly::ScalarType;

// (x + offsets) * scale, with the offsets along the last dimension.
template <typename T, typename Offset> Tensor shifted(const Tensor &x, const std::vector<Offset> &offsets, T scale) {
  const int64_t count = offsets.size();
  if (count != 1 && (x.dim() == 0 || count != x.size(x.dim() - 1))) {
    throw std::runtime_error("vec must be as long as the input's last dimension");
  }
  Tensor result = torch::stable::empty_like(x);
  const T *in = x.const_data_ptr<T>();
  T *out = result.mutable_data_ptr<T>();
  for (int64_t i = 0; i < x.numel(); ++i) out[i] = (in[i] + offsets[i % count]) * scale;
  return result;
}

Tensor shiftedInts(const Tensor &x, const Ints &offsets) {
  return x.scalar_type() == ScalarType::Long ? shifted<int64_t>(x, offsets, 1) : shifted<int32_t>(x, offsets, 1);
}

float divisor(const Tensor &x, const std::string &reduction) {
  if (reduction != "sum" && reduction != "mean") throw std::runtime_error("unknown reduction '" + reduction + "'");
  return reduction == "mean" ? x.numel() : 1;
}

Tensor reduced(const Tensor &x, const std::string &reduction) {
  const float *in = x.const_data_ptr<float>();
  return torch::stable::fill_(torch::stable::new_empty(x, Ints{}),
                              std::accumulate(in, in + x.numel(), 0.0) / divisor(x, reduction));
}

Tensors addScalarFloat(const Tensors &in, const Attributes &a) {
  return {shifted(in.at(0), Floats{a.get<float>("scalar")}, 1.0f)};
}

Tensors addScalarInt(const Tensors &in, const Attributes &a) {
  return {shiftedInts(in.at(0), {a.get<int64_t>("scalar")})};
}

Tensors addVecFloat(const Tensors &in, const Attributes &a) { return {shifted(in.at(0), a.get<Floats>("vec"), 1.0f)}; }

Tensors addVecInt(const Tensors &in, const Attributes &a) { return {shiftedInts(in.at(0), a.get<Ints>("vec"))}; }

Tensors addVecMul(const Tensors &in, const Attributes &a) {
  return {shifted(in.at(0), a.get<Floats>("vec"), a.get<float>("scalar"))};
}

Tensors addVecMulGradient(const Tensors &grads, const Tensors &, const Tensors &, const Attributes &a) {
  return {shifted(grads.at(0), Floats{0}, a.get<float>("scalar"))};
}

Tensors reduce(const Tensors &in, const Attributes &a) { return {reduced(in.at(0), a.get<std::string>("reduction"))}; }

Tensors reduceThree(const Tensors &in, const Attributes &a) {
  const Strings how = a.get<Strings>("reductions");
  return {reduced(in.at(0), how.at(0)), reduced(in.at(1), how.at(1)), reduced(in.at(2), how.at(2))};
}

Tensors manyAttributes(const Tensors &in, const Attributes &a) {
  const bool floats = a.get<float>("float_one") == 1 && a.get<float>("float_minus_two") == -2 &&
                      a.get<Floats>("floats_one_two_three") == Floats{1, 2, 3} &&
                      a.get<Floats>("floats_minus_one_two_three") == Floats{-1, -2, -3};
  const bool ints = a.get<int>("int_zero") == 0 && a.get<int>("int_minus_five") == -5 &&
                    a.get<Ints>("ints_one_two_three") == Ints{1, 2, 3} &&
                    a.get<Ints>("ints_minus_one_two_three") == Ints{-1, -2, -3};
  const bool strings = a.get<std::string>("a_string") == R"(string with quotes and slash " ' \ end)" &&
                       a.get<Strings>("strs") == Strings{"\1", "\2", "\3"};
  return {torch::stable::fill_(torch::stable::new_empty(in.at(0), Ints{1}), floats && ints && strings)};
}

const char *const domain = "test.poptorch";
abele::Op<addScalarFloat> addScalarFloatOp(domain, "AddScalarFloat", 1);
abele::Op<addScalarInt> addScalarIntOp(domain, "AddScalarInt", 1);
abele::Op<addVecFloat> addVecFloatOp(domain, "AddScalarVecFloat", 1);
abele::Op<addVecInt> addVecIntOp(domain, "AddScalarVecInt", 1);
abele::Op<addVecMul, addVecMulGradient> addVecMulOp(domain, "AddVecScalarMulFloat", 1);
abele::Op<reduce> reduceOp(domain, "ReduceOp", 1);
abele::Op<reduceThree> reduceThreeOp(domain, "ThreeReduceOp", 1);
abele::Op<manyAttributes> manyAttributesOp(domain, "ManyAttributeOp", 1);

} // namespace
