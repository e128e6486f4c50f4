/* The Objective-C runtime and Metal, loaded when first needed. YOKE_METAL_LIBRARY names one file to load in
 * place of them all. */
#pragma once

#include "device/gpu/metal/messages.h"

#define DECLARE_SELECTOR(name, selector, result, parameters) objc_sel name;

extern struct objc_runtime {
    void (*send)(void);
    objc_id (*find_class)(const char *name);
    objc_sel (*register_name)(const char *name);
    void *(*push_pool)(void); /* what is not ours lasts until the thread pops its autorelease pool */
    void (*pop_pool)(void *pool);
    objc_id (*create_device)(void);
    struct {
        METAL_MESSAGES(DECLARE_SELECTOR)
    } selectors;
} objc;

/* A message to NULL does nothing, and gives 0. */
#define SEND(receiver, name) ((name##_method *)objc.send)(receiver, objc.selectors.name)
#define SEND_WITH(receiver, name, ...)                                                                       \
    ((name##_method *)objc.send)(receiver, objc.selectors.name, __VA_ARGS__)

/* `present` says whether this system has Metal at all. */
bool objc_load(bool *present);

objc_id objc_new(const char *class_name); /* NULL if there is no such class */

/* These two results belong to the pool. */
objc_id objc_string(const char *text);
const char *objc_text(objc_id string);

/* Fails with an NSError, which may be NULL, after what the caller could not do. */
bool objc_failure(const char *action, objc_id error);
