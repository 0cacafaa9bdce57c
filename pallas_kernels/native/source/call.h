// One call from XLA: its buffers, its attributes and its errors.
// This uses XLA's C interface, because the C++ one would add seconds to a user's first start.
#pragma once

#include "vectors.h"
#include "xla/ffi/api/c_api.h"

using Error = const char*;  // Null means success.

#define REQUIRE(condition) \
  if (!(condition)) return "A jaxllm CPU kernel was given arrays that fail the check " #condition

constexpr XLA_FFI_DataType F32 = XLA_FFI_DataType_F32, F16 = XLA_FFI_DataType_F16,
                           BF16 = XLA_FFI_DataType_BF16, S8 = XLA_FFI_DataType_S8,
                           S32 = XLA_FFI_DataType_S32, U16 = XLA_FFI_DataType_U16,
                           U32 = XLA_FFI_DataType_U32, U8 = XLA_FFI_DataType_U8;
constexpr int64_t kAny = -1;

struct Array : XLA_FFI_Buffer {
  template <class T> T* as() const { return static_cast<T*>(data); }

  template <class... Sizes> bool is(XLA_FFI_DataType type, Sizes... sizes) const {
    int axis = 0;
    return dtype == type && rank == sizeof...(sizes) && (fits(axis++, sizes) && ...);
  }

  bool fits(int axis, int64_t size) const { return size == kAny || dims[axis] == size; }
};

struct Call : XLA_FFI_CallFrame {
  bool has(int64_t inputs, int64_t outputs) const {
    return args.size == inputs && rets.size == outputs;
  }

  const Array& input(int index) const { return *static_cast<Array*>(args.args[index]); }
  const Array& output(int index) const { return *static_cast<Array*>(rets.rets[index]); }

  // Every attribute is a float64. One that was not given is zero.
  double attribute(const char* name) const {
    for (int64_t i = 0; i < attrs.size; ++i) {
      const XLA_FFI_ByteSpan* its = attrs.names[i];
      if (its->len != strlen(name) || memcmp(its->ptr, name, its->len)) continue;
      const auto* scalar = static_cast<XLA_FFI_Scalar*>(attrs.attrs[i]);
      if (attrs.types[i] == XLA_FFI_AttrType_SCALAR && scalar->dtype == XLA_FFI_DataType_F64)
        return load<double>(scalar->value);
    }
    return 0;
  }

  // Returns whether a call into XLA worked, and frees its error if not.
  bool succeeded(XLA_FFI_Error* error) const {
    XLA_FFI_Error_Destroy_Args destroy{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    if (error) api->XLA_FFI_Error_Destroy(&destroy);
    return !error;
  }
};

// Runs a kernel, or answers XLA's question about the version of the interface.
static XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, Error (*kernel)(const Call&)) {
  auto* extension = frame->extension_start;
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                             XLA_FFI_API_MINOR};
    metadata->traits = 0;
    metadata->state_type_id = {0};
    return nullptr;
  }
  XLA_FFI_Error_Create_Args error{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr,
                                  kernel(*static_cast<Call*>(frame)),
                                  XLA_FFI_Error_Code_INVALID_ARGUMENT};
  return error.message ? frame->api->XLA_FFI_Error_Create(&error) : nullptr;
}
