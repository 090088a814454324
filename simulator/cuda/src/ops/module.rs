//! Loads and unloads code, and charges contexts for it.
//!
//! A module is loaded into the current context at once. A library is loaded into a context when first used there.

use std::ffi::CString;

use crate::base::error::{Error, Result, require};
use crate::base::handle::Handle;
use crate::state::driver::Driver;
use crate::state::module::{Function, Module};

impl Driver {
    /// Adds a module that belongs to the context `owner`, or a library if `owner` is `None`.
    pub fn add_module(&mut self, image: &str, owner: Option<Handle>) -> Result<Handle> {
        let handle = self.new_handle();
        let module = Module::parse(image, owner, self.machine().settings().page())?;
        self.modules.insert(handle, module);
        if let Some(context) = owner
            && let Err(error) = self.load_module_into(handle, context)
        {
            self.modules.remove(&handle);
            return Err(error);
        }
        Ok(handle)
    }

    /// Charges a context for a module's or a library's code, unless it has been charged already.
    pub fn load_module_into(&mut self, handle: Handle, context: Handle) -> Result {
        let id = self.context(context)?.id;
        let module = self.modules.get(&handle).ok_or(Error::InvalidHandle)?;
        require(module.owner.is_none_or(|owner| owner == context), Error::InvalidHandle)?;
        if !module.loaded_in.contains(&context) {
            self.take_memory(id, module.bytes)?;
            self.modules.entry(handle).and_modify(|module| module.loaded_in.push(context));
        }
        Ok(())
    }

    /// Removes a module or a library with its kernels, and frees its memory in every context.
    pub fn unload_module(&mut self, handle: Handle) -> Result {
        let module = self.modules.remove(&handle).ok_or(Error::InvalidHandle)?;
        self.functions.retain(|_, function| function.module != handle);
        for context in &module.loaded_in {
            self.machine().session().return_memory(self.contexts[context].id, module.bytes);
        }
        Ok(())
    }

    /// Forgets the code in a context that is being destroyed. Its memory is freed with the context.
    pub fn drop_modules_of(&mut self, context: Handle) {
        self.modules.retain(|_, module| module.owner != Some(context));
        self.modules.values_mut().for_each(|module| module.loaded_in.retain(|&other| other != context));
        self.functions.retain(|_, function| self.modules.contains_key(&function.module));
    }

    /// Returns the handle of a kernel. Asking again for the same kernel gives the same handle.
    pub fn find_function(&mut self, module: Handle, name: String) -> Result<Handle> {
        let names = &self.modules.get(&module).ok_or(Error::InvalidHandle)?.kernel_names;
        require(names.as_ref().is_none_or(|names| names.contains(&name)), Error::NotFound)?;
        let function = Function { module, name: CString::new(name).unwrap_or_default() };
        let known = self.functions.iter().find(|(_, known)| **known == function).map(|(&handle, _)| handle);
        let handle = known.unwrap_or_else(|| self.new_handle());
        self.functions.entry(handle).or_insert(function);
        Ok(handle)
    }
}
